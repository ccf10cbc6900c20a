"""What a log format must do, and what those that keep only counts share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypedDict

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange, named_provider, provider_of
from warmfront.apis.fields import RecordError, token_count
from warmfront.cache.bill import Bill
from warmfront.cache.servers import SERVERS, named_server
from warmfront.logs.values import parse_json
from warmfront.prompt.jsontext import Fields


class Origin(NamedTuple):
    """The file that is being read."""

    name: str
    on_problem: Callable[[int, str], None]
    """Takes a line, or 0 for the whole file, and what is wrong."""
    find_body: Callable[[str], bytes | None]
    """Gives a body that is stored apart from its log, if the user named it."""


class LogFormat(ABC):
    """One is made for each file, so it may keep what a record says of later ones."""

    name: str
    skim: ClassVar[Any] = None
    """The fields that it reads, from `only`, where a line is mostly text that it does not need."""
    is_companion = False
    """The file goes with a log, so it is no fault that it holds no call."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    @abstractmethod
    def recognises(self, record: Fields) -> bool: ...

    @abstractmethod
    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        """The exchanges that a record completes, each with its line. It may raise RecordError."""

    def finish(self) -> Iterable[Exchange]:
        """Those that only the end of the file completes."""
        return ()

    def each(
        self, entries: list[Fields], convert: Callable[[Fields], Exchange | None], line: int = 0
    ) -> Iterator[Exchange]:
        """Go on after a bad entry of one record. Entries are numbered, unless given a `line`."""
        for number, entry in enumerate(entries, 1):
            try:
                yield from placed(convert(entry), line or number)
            except RecordError as error:
                self.origin.on_problem(line or number, str(error))


class Branches:
    """Names the threads of sessions whose entries form a tree: `id`, `id#2` and so on."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._heads: dict[str, int] = {}

    def start(self, session: str) -> str:
        self._counts[session] += 1
        return session if self._counts[session] == 1 else f"{session}#{self._counts[session]}"

    def extend(self, session: str, thread: str, follows: int, line: int) -> str:
        """The thread of the answer on a line: a new one, unless it follows its thread's last."""
        thread = thread if self._heads.get(thread, follows) == follows else self.start(session)
        self._heads[thread] = line
        return thread


def only(names: str, **nested: Any) -> Any:
    """The type of an object of which only some fields are built."""
    make: Any = TypedDict
    return make("Skimmed", {**dict.fromkeys(names.split(), Any), **nested}, total=False)


def placed(exchange: Exchange | None, line: int) -> tuple[Exchange, ...]:
    if exchange is None:
        return ()
    exchange.line = line
    return (exchange,)


def billed_exchange(host: str, model: str, bill: Bill, start_s: float | None) -> Exchange:
    """`host` is the log's own word for who served the model."""
    provider, platform = _served_by(host, model)
    if platform in SERVERS and not bill.usage.cached_tokens:
        # Clients write 0 for a count that such a server does not give.
        bill = bill._replace(counts_cache=False)
    return Exchange(
        provider=provider, platform=platform, model=model or "unknown", bill=bill, start_s=start_s
    )


@lru_cache(maxsize=256)
def _served_by(host: str, model: str) -> tuple[Provider, str]:
    named = named_provider(host := host.lower())
    provider = named if named and (named is Provider.BEDROCK or not model) else provider_of(model)
    cloud = next((name for name in ("vertex", "azure") if name in host), host)
    return provider, "" if named else named_server(host) or cloud


def needed_count(fields: Fields, name: str) -> int:
    """A count without which the usage means nothing. Null is not zero."""
    if fields.get(name) is None:
        raise RecordError(f"a call whose usage has no `{name}`, so it is left out")
    return token_count(fields, name)


def stored_object(value: Any) -> Fields:
    """An object, which a database's or a table's export may hold as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        value = parse_json(value)
    return value if isinstance(value, dict) else {}
