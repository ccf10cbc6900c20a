"""From a pass's logits to the tokens of its replies."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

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
        if feed.every_row:
            _score_prompt(task, rows, end - feed.logit_rows, len(feed.tokens))
        if feed.want_logits and not feed.decoding:
            task.siblings = [task.sibling(at + 1) for at in range(len(task.job.siblings))]
            due += [(sibling, end - 1) for sibling in task.siblings]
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


def _score_prompt(task: Task, rows: Rows, first_row: int, count: int) -> None:
    """Each row scores the token after its own."""
    length = task.state.length
    following = task.job.tokens.ids[length - count + 1 : length + 1].tolist()
    assert task.job.scoring is not None
    choices = [replace(task.job.scoring, given=token) for token in following]
    task.prompt_scores += rows.choose(range(first_row, first_row + len(choices)), choices)()
