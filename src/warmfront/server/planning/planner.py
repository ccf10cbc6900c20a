"""Turns a request into a job: its tokens, what it may read, and what it asks to write."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.apis.answer import Update
from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.api import Provider
from warmfront.apis.errors import ApiError
from warmfront.cache.lookup import Prefix, Query, Write, in_reach, step_ends
from warmfront.cache.rules import Rules
from warmfront.chat.base import ChatFormat, Rendering
from warmfront.prompt.jsontext import encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Prompt, Tier
from warmfront.server.jobs import Job, Tokens
from warmfront.server.planning.ask import Ask
from warmfront.server.planning.days import CachedDays
from warmfront.server.planning.tokenizing import SpanCache
from warmfront.server.scheduling.next_turns import LEAST_TOKENS


class _Caching(NamedTuple):
    tokens: Tokens
    candidates: Sequence[Prefix]
    writes: Sequence[Write]
    rules: Rules
    likely_ends: Sequence[int]
    aliases: Sequence[bytes] = ()


class Planner:
    """Any thread may use it."""

    def __init__(
        self,
        chat: ChatFormat,
        model: str,
        context_tokens: int,
        rules: Mapping[Provider, Rules],
        days: CachedDays,
        recurrent: bool = False,
        strict: bool = False,
        coarse_step_tokens: int | None = None,
    ) -> None:
        """With `coarse_step_tokens`, automatic entries end only at such steps and at blocks."""
        self._coarse_step_tokens = coarse_step_tokens
        self.chat = chat
        self._model = model
        self._context_tokens = context_tokens
        self._rules = rules[Provider.ANTHROPIC]
        self._automatic_rules = rules[Provider.OPENAI]
        self._strict = strict
        self._spans = SpanCache(strict=strict)
        self._days = days
        self._recurrent = recurrent

    def job(self, ask: Ask, workspace: str, notify: Callable[[Sequence[Update]], None]) -> Job:
        if self.chat.prints_date:
            plans = {day: self._caching(ask, workspace, day) for day in self._days.candidates()}
            day, caching = max(plans.items(), key=lambda plan: self._live_blocks(plan[1]))
        else:
            day, caching = None, self._caching(ask, workspace, None)
        prompt_tokens = len(caching.tokens.ids)
        if prompt_tokens > self._context_tokens:
            raise self._too_long(str(prompt_tokens))
        # The last token of a reply is never fed back, so a full context can still give one.
        room = max(1, self._context_tokens - prompt_tokens)
        job = Job(
            workspace=workspace,
            cache_key=ask.automatic_key or "",
            day=day,
            **caching._asdict(),
            reply=self.chat.reply(ask.prompt, ask.options, caching.tokens.ids),
            max_tokens=room if ask.max_tokens is None else min(ask.max_tokens, room),
            notify=notify,
        )
        if day:
            self._keep_day(day, caching)
        return job

    def count_tokens(self, ask: Ask) -> int:
        rendering = self.chat.render(ask.prompt, ask.options, day=self._days.candidates()[0])
        # Callers count a prompt to learn whether it fits, so one that does not is counted too.
        if rendering.min_tokens > 4 * self._context_tokens:
            raise self._too_long(f"at least {rendering.min_tokens}")
        return sum(map(len, rendering.tokenize()))

    def next_turn(self, ask: Ask, job: Job, content: list[dict[str, Any]]) -> Tokens | None:
        """How the next turn will begin, unless the markers show that there will be none."""
        automatic, blocks = ask.automatic_key is not None, ask.prompt.blocks
        marks_a_document = job.writes and job.writes[-1].prefix.block < len(blocks) - 1
        first_turn = all(block.role != "assistant" for block in blocks)
        if self._strict or not content or (marks_a_document and first_turn and not automatic):
            return None
        turns = [{"role": "assistant", "content": content}, {"role": "user", "content": "."}]
        prompt = parse_messages({**ask.body, "messages": [*ask.body["messages"], *turns]})
        rendering = self.chat.render(prompt, ask.options, day=job.day)
        ids, cuts = self._spans.tokenize(job.workspace, rendering)
        ids, cuts = ids[: cuts[-2]], cuts[:-1]
        if not len(job.tokens.ids) + LEAST_TOKENS <= len(ids) <= self._context_tokens:
            return None
        return Tokens(ids, self._automatic_cuts(len(ids), cuts) if automatic else cuts)

    def _caching(self, ask: Ask, workspace: str, day: date | None) -> _Caching:
        rendering = self.chat.render(ask.prompt, ask.options, day=day)
        if rendering.min_tokens > self._context_tokens:
            raise self._too_long(f"at least {rendering.min_tokens}")
        if ask.automatic_key is None:
            return self._at_markers(ask, workspace, rendering)
        return self._automatically(ask, workspace, rendering)

    def _live_blocks(self, caching: _Caching) -> int:
        """Blocks or steps, because one day's date may take more tokens than another's."""
        hit = self._days.longest_live(caching.candidates)
        return hit.block + 1 if hit else 0

    def _keep_day(self, day: date, caching: _Caching) -> None:
        if hit := self._days.longest_live(caching.candidates):
            self._days.note([hit.key], day)
        self._days.note(caching.aliases, day, caching.rules.short_ttl_s)
        for write in caching.writes:
            self._days.note([write.prefix.key], day, write.ttl_s)

    def _at_markers(self, ask: Ask, workspace: str, rendering: Rendering) -> _Caching:
        prompt, rules = ask.prompt, self._rules
        # A template may put later blocks before earlier ones. The rendered text is part of the
        # key, so that a hit always means equal tokens.
        block_keys = prefix_keys(prompt, key_root("", workspace, self._model))
        keys = [sha256(a + b).digest() for a, b in zip(block_keys, rendering.digests, strict=True)]
        tokens = self._spans.tokenize(workspace, rendering)
        query = Query(prompt, keys, tokens.cuts.tolist().__getitem__, len(tokens.ids), rules)
        candidates = list(map(query.prefix, in_reach(prompt, rules)))
        ends = tokens.cuts[_likely_ends(prompt)].tolist()
        return _Caching(tokens, candidates, query.plan(None).writes, rules, ends)

    def _automatically(self, ask: Ask, workspace: str, rendering: Rendering) -> _Caching:
        """One entry at the last whole step, which also answers for every earlier step.

        A recurrent model's entry answers only for its own end, so it gets several.
        """
        ids, block_ends = self._spans.tokenize(workspace, rendering)
        # A reply needs the last token's logits, and a recurrent state cannot step back for them.
        cuts = self._automatic_cuts(len(ids) - self._recurrent, block_ends)
        root = [*key_root("", workspace, self._model), ask.automatic_key]
        running = sha256(b"warmfront-steps-v1" + encode(root))
        prefixes: list[Prefix] = []
        for index, stop in enumerate(cuts.tolist()):
            running.update(ids[prefixes[-1].tokens if prefixes else 0 : stop].tobytes())
            prefixes.append(Prefix(index, running.digest(), stop))
        written, rules = prefixes[-1:], self._automatic_rules
        if self._coarse_step_tokens and (steps := step_ends(len(ids), rules)):
            # The shortest that holds all that the rules promise.
            written = [prefix for prefix in prefixes if prefix.tokens >= steps[-1]][:1] or written
        if self._recurrent:
            ends = {min(end, len(ids) - 1) for end in block_ends[_likely_ends(ask.prompt)].tolist()}
            written = [prefix for prefix in prefixes if prefix.tokens in ends]
        return _Caching(
            Tokens(ids, cuts),
            prefixes[::-1],
            [
                Write(prefix, rules.long_ttl_s if ask.long_retention else rules.short_ttl_s)
                for prefix in written
            ],
            rules,
            (),
            [prefix.key for prefix in prefixes[: written[-1].block]] if written else [],
        )

    def _automatic_cuts(self, tokens: int, block_ends: NDArray[np.int32]) -> NDArray[np.int32]:
        steps = np.array(step_ends(tokens, self._automatic_rules), np.int32)
        if self._coarse_step_tokens:
            steps = steps[steps % self._coarse_step_tokens == 0]
        elif not self._recurrent:
            return steps
        ends = np.minimum(block_ends, tokens)
        return np.union1d(steps, ends[ends >= self._automatic_rules.min_tokens])

    def _too_long(self, tokens: str) -> ApiError:
        message = f"prompt is too long: {tokens} tokens > {self._context_tokens} maximum"
        return ApiError(400, message, code="context_length_exceeded")


def _likely_ends(prompt: Prompt) -> list[int]:
    """The blocks that later prompts are most likely to continue from.

    They are the last of the system text, and the last two that the model did not write: a document
    and a question, or the previous turn and this one.
    """
    system = [at for at, block in enumerate(prompt.blocks) if block.tier < Tier.MESSAGES]
    asked = [at for at, block in enumerate(prompt.blocks) if block.role != "assistant"]
    return system[-1:] + asked[-2:]
