"""What a log format must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError
from warmfront.prompt.jsontext import Fields


class LogFormat(ABC):
    """One is made for each file, so it may keep what a record says of later ones."""

    name: str

    def __init__(
        self, on_problem: Callable[[int, str], None], find_body: Callable[[str], bytes | None]
    ) -> None:
        """`find_body` gives a body that is stored apart from its log, if the user named it."""
        self.on_problem, self.find_body = on_problem, find_body

    @abstractmethod
    def recognises(self, record: Fields) -> bool: ...

    @abstractmethod
    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        """The exchanges that a record completes, each with its line. It may raise RecordError."""

    def finish(self) -> Iterable[Exchange]:
        """Those that only the end of the file completes."""
        return ()

    def each(
        self, entries: list[Fields], convert: Callable[[Fields], Exchange | None]
    ) -> Iterator[Exchange]:
        """Number the entries of one record, and go on after a bad one."""
        for number, entry in enumerate(entries, 1):
            try:
                yield from placed(convert(entry), number)
            except RecordError as error:
                self.on_problem(number, str(error))


def placed(exchange: Exchange | None, line: int) -> Iterator[Exchange]:
    if exchange is not None:
        exchange.line = line
        yield exchange
