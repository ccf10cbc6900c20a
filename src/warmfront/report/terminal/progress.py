"""What reading logs says on standard error: a progress bar, and the lines it could not use."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from warmfront.logs.reader import Problem, Progress
from warmfront.report.terminal.text import counted, plain

if TYPE_CHECKING:
    import rich.progress

_FIRST_DRAW_S = 0.1
_REDRAW_S = 0.15
_PROBLEMS = 8


def print_problems(problems: list[Problem], *, everything: bool = False) -> None:
    """Bad lines come first: a folder often holds files that were never meant as logs."""
    lines = [str(problem) for problem in problems if not problem.skipped_file]
    lines += [f"skipped {problem}" for problem in problems if problem.skipped_file]
    if not everything and len(lines) > _PROBLEMS:
        more = counted(len(lines) - _PROBLEMS + 1, "more problem")
        lines[_PROBLEMS - 1 :] = [f"{more}, which `warmfront report --all` lists"]
    for line in lines:
        print(f"warmfront: {plain(line)}", file=sys.stderr)


@contextmanager
def progress_bar(clock: Callable[[], float] = time.monotonic) -> Iterator[Progress | None]:
    """Appears only on a terminal and only when reading takes a while, and leaves nothing behind."""
    if not sys.stderr.isatty():
        yield None
        return
    due_s = clock() + _FIRST_DRAW_S
    bar: rich.progress.Progress | None = None

    def update(stage: str, done: int, total: int | None) -> None:
        nonlocal due_s, bar
        if clock() < due_s:
            return
        due_s = clock() + _REDRAW_S
        bar = bar or stack.enter_context(_new_bar(stage))
        bar.update(bar.task_ids[0], description=stage, completed=done, total=total, refresh=True)

    with ExitStack() as stack:
        yield update


def _new_bar(stage: str) -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    bar = Progress(
        "{task.description}",
        BarColumn(),
        "{task.completed:,} requests",
        TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
    )
    bar.add_task(stage, total=None)
    return bar
