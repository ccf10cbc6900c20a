"""From a pass's logits to the tokens of its replies."""

import logging
from collections.abc import Callable, Sequence

from warmfront.engine.base import Feed
from warmfront.engine.choice import Rows
from warmfront.server.scheduling.tasks import Task

logger = logging.getLogger(__name__)


def choose_tokens(
    rows: Rows, batch: Sequence[tuple[Task, Feed]], meanwhile: Callable[[], None]
) -> list[Task]:
    """Give each reply its tokens, for as long as its draft was right. Returns those that failed.

    Each round chooses one token for the whole batch. `meanwhile` runs before the first is awaited.
    """
    due, end = [], 0
    for task, feed in batch:
        end += feed.logit_rows
        if feed.want_logits:
            due.append((task, end - 1 - len(task.draft)))
    failed: list[Task] = []
    first = True
    while due or first:
        asked, choices = [], []
        for task, row in due:
            try:
                choices.append(task.job.reply.choice())
                asked.append((task, row))
            except Exception:
                logger.exception("a request failed")
                failed.append(task)
        wait = rows.choose([row for _, row in asked], choices)
        if first:
            meanwhile()
        due, first = [], False
        for (task, row), chosen in zip(asked, wait(), strict=True):
            try:
                if task.take(chosen):
                    due.append((task, row + 1))
            except Exception:
                logger.exception("a request failed")
                failed.append(task)
    return failed
