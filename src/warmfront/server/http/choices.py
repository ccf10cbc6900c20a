"""Writes a response from its jobs' events: one reply, or OpenAI's choices with their logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, cast

from warmfront.apis.answer import (
    Answer,
    BlockStart,
    BlockStop,
    Delta,
    Failed,
    Finished,
    Started,
    Stop,
    Update,
)
from warmfront.apis.api import Api
from warmfront.apis.frames import sse
from warmfront.apis.openai_chat import CHAT
from warmfront.apis.openai_chat.response import DONE
from warmfront.cache.usage import Usage
from warmfront.chat.vocabulary import Vocabulary
from warmfront.engine.choice import Chosen
from warmfront.prompt.jsontext import Fields, decode
from warmfront.server.jobs import Job, JobEvent, OfSibling, PromptScored, Scored
from warmfront.server.planning.request import CheckedRequest

# OpenAI's stand-in for minus infinity, which JSON lacks.
_LEAST_LOGPROB = -9999.0


class Writer(Protocol):
    def add(self, job_number: int, job_event: JobEvent) -> bytes:
        """Take in a job's event, and give the bytes to stream."""

    def whole(self) -> Fields: ...


@dataclass
class OneReply:
    api: Api
    answer: Answer
    streams: bool

    def add(self, job_number: int, job_event: JobEvent) -> bytes:
        update = cast(Update, job_event)
        self.answer.add(update)
        return self.api.stream(self.answer, update) if self.streams else b""

    def whole(self) -> Fields:
        return self.api.whole(self.answer)


@dataclass
class _Choice:
    index: int
    answer: Answer
    echo: str = ""
    tokens: list[Chosen] = field(default_factory=list)
    sent_tokens: int = 0
    offset: int = 0
    """Where in the text the first token that has not been sent begins."""


class Choices:
    """`total` sums the choices' usage, and stops when the last of them does."""

    def __init__(
        self, checked: CheckedRequest, jobs: Sequence[Job], total: Answer, vocabulary: Vocabulary
    ) -> None:
        self._checked, self._jobs, self._total, self._vocabulary = checked, jobs, total, vocabulary
        self._choices = [
            _Choice(index, replace(total, blocks=[], reports_usage=False))
            for index in range(len(jobs) * checked.choices)
        ]
        self._unfinished = len(self._choices)

    def add(self, job_number: int, job_event: JobEvent) -> bytes:
        count = self._checked.choices
        family = self._choices[job_number * count :][:count]
        choice = family[job_event.number if isinstance(job_event, OfSibling) else 0]
        match job_event.event if isinstance(job_event, OfSibling) else job_event:
            case Started() as started:
                return self._start(job_number, family, started)
            case PromptScored(tokens):
                for each in family:
                    each.tokens = [Chosen(int(self._jobs[job_number].tokens.ids[0])), *tokens]
            case Scored(chosen):
                if chosen.token not in self._vocabulary.stop_ids and self._checked.max_tokens != 0:
                    choice.tokens.append(chosen)
            case Failed() as failure:
                self._total.add(failure)
                return CHAT.stream(self._total, failure)
            case Finished() as finished:
                return self._finish(choice, finished)
            case BlockStart() | Delta() | BlockStop() as update if self._checked.max_tokens != 0:
                choice.answer.add(update)
                self._count(isinstance(update, Delta))
                return self._chunk(choice, update)
        return b""

    def whole(self) -> Fields:
        choices = []
        for choice in self._choices:
            fields = CHAT.whole(choice.answer)["choices"][0]
            choices.append(self._spelt(choice, fields, fields.get("message", {})))
        return self._envelope(CHAT.whole(self._total), choices)

    def _start(self, job_number: int, family: list[_Choice], started: Started) -> bytes:
        total = self._total
        total.usage = Usage(*map(sum, zip(total.usage, started.usage, strict=True)))
        total.reused_tokens = (total.reused_tokens or 0) + (started.reused_tokens or 0)
        if not self._checked.raw_prompts:
            return b"".join(self._chunk(choice, started) for choice in family)
        raw = self._checked.raw_prompts[job_number]
        for choice in family if self._checked.echoes else ():
            choice.echo = raw if isinstance(raw, str) else self._vocabulary.decode(raw)
        return b""

    def _finish(self, choice: _Choice, finished: Finished) -> bytes:
        if self._checked.max_tokens == 0:
            finished = Finished(Stop("max_tokens"), 0)
        self._count(finished.output_tokens - choice.answer.usage.output_tokens)
        choice.answer.add(finished)
        self._unfinished -= 1
        events = self._chunk(choice, finished)
        if self._unfinished:
            return events
        self._total.stop = finished.stop
        totals = CHAT.whole(self._total) | {"object": "chat.completion.chunk"}
        usage = sse(self._envelope(totals, [])) if self._total.reports_usage else b""
        return events + usage + DONE

    def _count(self, tokens: int) -> None:
        usage = self._total.usage
        self._total.usage = usage._replace(output_tokens=usage.output_tokens + tokens)

    def _chunk(self, choice: _Choice, update: Update) -> bytes:
        """The chunk of a chat with one choice, made over."""
        event = (
            CHAT.stream(choice.answer, update).removesuffix(DONE) if self._checked.stream else b""
        )
        if not event:
            return b""
        chunk = decode(event.removeprefix(b"data: "))
        fields = chunk["choices"][0]
        if isinstance(update, Started):
            fields["delta"]["content"] = None
        return sse(self._envelope(chunk, [self._spelt(choice, fields, fields["delta"])]))

    def _envelope(self, chat: Fields, choices: list[Fields]) -> Fields:
        kind = "text_completion" if self._checked.raw_prompts else chat["object"]
        return chat | {"object": kind, "choices": choices}

    def _spelt(self, choice: _Choice, fields: Fields, message: Fields) -> Fields:
        """With the echo and the log-probabilities that have not been sent yet."""
        tokens, choice.sent_tokens = choice.tokens[choice.sent_tokens :], len(choice.tokens)
        wanted = self._checked.options.top_logprobs is not None
        if not self._checked.raw_prompts:
            content = [
                self._token(each.token, each.logprob)
                | {"top_logprobs": [self._token(*pair) for pair in each.likeliest]}
                for each in tokens
            ]
            logprobs = {"content": content, "refusal": None} if wanted else None
            return fields | {"index": choice.index, "logprobs": logprobs}
        text, choice.echo = choice.echo + (message.get("content") or ""), ""
        return {
            "index": choice.index,
            "text": text,
            "logprobs": self._columns(choice, tokens) if wanted else None,
            "finish_reason": fields["finish_reason"],
        }

    def _token(self, token: int, logprob: float | None) -> Fields:
        raw = self._vocabulary.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": _finite(logprob), "bytes": [*raw]}

    def _columns(self, choice: _Choice, tokens: list[Chosen]) -> Fields:
        offsets = []
        for each in tokens:
            offsets.append(choice.offset)
            # A character counts where its first byte is.
            choice.offset += sum(
                byte & 0xC0 != 0x80 for byte in self._vocabulary.token_bytes(each.token)
            )
        return {
            "tokens": [self._name(each.token) for each in tokens],
            "token_logprobs": [_finite(each.logprob) for each in tokens],
            "top_logprobs": [
                None
                if each.logprob is None
                else {
                    self._name(x): _finite(p)
                    for x, p in [*each.likeliest, (each.token, each.logprob)]
                }
                for each in tokens
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """Part of a character is spelt as OpenAI does, so that two such tokens stay apart."""
        raw = self._vocabulary.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)
