"""`Rows` on the device. A whole batch's tokens are chosen there, and only they come back.

Weights are summed as whole numbers, so that no order of summing, and so no batch, changes a draw.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from warmfront.engine.choice import Choice, Chosen, Logits
from warmfront.engine.sampling import GROUP_TOKENS
from warmfront.engine.torch.runtime import Mark, Tensor, to_device

_WEIGHT_UNIT = 2.0**40


class DeviceRows:
    def __init__(self, logits: Tensor, rows: Sequence[int]) -> None:
        """`rows` says which of `logits` are meant, in order."""
        self._logits, self._rows = logits, np.array(rows, np.int64)
        self._likeliest: list[int] | None = None

    def array(self) -> Logits:
        logits: Logits = self._logits[self._send(self._rows)].float().cpu().numpy()
        return logits

    def choose(self, rows: Sequence[int], choices: Sequence[Choice]) -> Callable[[], list[Chosen]]:
        """If memory runs out, it takes half the rows at a time, which changes no token."""
        if len(rows) <= 1:
            return self._begin(rows, choices)
        with suppress(torch.OutOfMemoryError):
            return self._begin(rows, choices)
        half = len(rows) // 2
        first = self.choose(rows[:half], choices[:half])
        second = self.choose(rows[half:], choices[half:])
        return lambda: first() + second()

    def _begin(self, rows: Sequence[int], choices: Sequence[Choice]) -> Callable[[], list[Chosen]]:
        known = [self._known(row, choice) for row, choice in zip(rows, choices, strict=True)]
        rest = [at for at, chosen in enumerate(known) if chosen is None]
        if not rest:
            return lambda: [chosen for chosen in known if chosen]
        asked = [choices[at] for at in rest]
        index = self._send(self._rows[[rows[at] for at in rest]])
        results = self._choose(self._logits[:, : asked[0].vocabulary][index].float(), asked)
        if self._likeliest is None and len(rows) < len(self._rows):
            # A greedy reply can then check the rest of its draft without asking the device again.
            results["likeliest"] = self._logits.argmax(1)
        results = {name: each.to("cpu", non_blocking=True) for name, each in results.items()}
        done = Mark(self._logits.device)

        def wait() -> list[Chosen]:
            done.wait()
            lists = {name: each.tolist() for name, each in results.items()}
            self._likeliest = lists.get("likeliest", self._likeliest)
            fresh = (_chosen(lists, at, choice) for at, choice in enumerate(asked))
            return [chosen or next(fresh) for chosen in known]

        return wait

    def _known(self, row: int, choice: Choice) -> Chosen | None:
        if choice.top_logprobs is not None:
            return None
        if choice.given is not None:
            return Chosen(choice.given)
        if self._likeliest is None or not choice.sampling.is_greedy:
            return None
        token = self._likeliest[self._rows[row]]
        is_plain = choice.repeated is None and choice.allowed is None and not choice.bias
        is_open = token not in choice.banned and token < (choice.vocabulary or token + 1)
        return Chosen(token) if is_plain and is_open else None

    def _choose(self, logits: Tensor, choices: Sequence[Choice]) -> dict[str, Tensor]:
        counts = [each.top_logprobs for each in choices if each.top_logprobs is not None]
        logprobs = logits.log_softmax(1) if counts else None
        overrides = [[_or(each.given, -1), _or(each.if_likeliest, -1)] for each in choices]
        first = logits.argmax(1) if max(map(max, overrides)) >= 0 else None
        self._adjust(logits, choices)
        tokens = logits.argmax(1)
        if not all(choice.sampling.is_greedy for choice in choices):
            tokens = self._sample(logits, tokens, choices)
        if first is not None:
            given, preferred = self._send(np.array(overrides)).unbind(1)
            tokens = torch.where(given >= 0, given, torch.where(first == preferred, first, tokens))
        if logprobs is None:
            return {"tokens": tokens}
        values, ids = logprobs.topk(min(max(counts), logits.shape[1]))
        # A prompt's token is scored before the pass that would refuse it.
        own = logprobs.gather(1, tokens.clamp(max=logits.shape[1] - 1)[:, None])[:, 0]
        return {"tokens": tokens, "logprobs": own, "top_ids": ids, "top_logprobs": values}

    def _adjust(self, logits: Tensor, choices: Sequence[Choice]) -> None:
        size, flat = logits.shape[1], logits.view(-1)
        repeated, penalties, masked, masks = [], [], [], []
        added: dict[int, float] = {}
        for at, choice in enumerate(choices):
            if choice.repeated is not None:
                repeated.append(choice.repeated + at * size)
                penalties.append(np.full(len(choice.repeated), choice.repetition, np.float32))
            if choice.bias or choice.banned:
                # A token that only the tokenizer has would fall in the next row, or past the end.
                biases = {**(choice.bias or {}), **dict.fromkeys(choice.banned, -np.inf)}
                added |= {at * size + token: by for token, by in biases.items() if token < size}
            if choice.allowed is not None:
                masked.append(at)
                masks.append(choice.allowed[: -(-size // 8)])
        if repeated:
            index, penalty = (self._send(np.concatenate(each)) for each in (repeated, penalties))
            seen = flat[index]
            flat[index] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if added:
            index = self._send(np.fromiter(added, np.int64))
            flat[index] += self._send(np.fromiter(added.values(), np.float32))
        if masked:
            index, shifts = self._send(np.array(masked)), self._send(np.arange(8, dtype=np.uint8))
            bits = (self._send(np.stack(masks))[..., None] >> shifts & 1).flatten(1)[:, :size]
            logits[index] = logits[index].masked_fill(bits == 0, -torch.inf)

    def _sample(self, logits: Tensor, best: Tensor, choices: Sequence[Choice]) -> Tensor:
        size = logits.shape[1]
        settings = np.array([_settings(choice, size) for choice in choices])
        temperature, top_k, top_p, min_p, draw = self._send(settings)[:, :, None].unbind(1)
        weights = ((logits - logits.gather(1, best[:, None])) / temperature.float()).exp_()
        units, floor = (weights * _WEIGHT_UNIT).long(), min_p.float()
        narrowed = (settings[:, 1] < size) | (settings[:, 2] < 1)
        if narrowed.any():
            # Both limits become a least weight. Tokens that tie with the last one are kept.
            ranked = weights.topk(int(settings[narrowed, 1].max())).values
            last = (top_k.long() - 1).clamp(max=ranked.shape[1] - 1)
            least = torch.where(top_k < size, ranked.gather(1, last), 0)
            total = (units * (weights >= least)).sum(1, keepdim=True)
            running = (ranked * _WEIGHT_UNIT).long().cumsum(1)
            edge = torch.searchsorted(running, (top_p * total).long()).minimum(last)
            floor = floor.maximum(torch.where(top_p < 1, ranked.gather(1, edge), least))
        units *= weights >= floor
        # A running sum is slow, so find the group of tokens first.
        groups = torch.nn.functional.pad(units, (0, -size % GROUP_TOKENS)).unflatten(
            1, (-1, GROUP_TOKENS)
        )
        sums = groups.sum(2)
        ends = sums.cumsum(1)
        target = (draw * ends[:, -1:]).long().minimum(ends[:, -1:]).clamp(min=1)
        group = torch.searchsorted(ends, target).clamp(max=ends.shape[1] - 1)
        members = groups.gather(1, group[..., None].expand(-1, 1, GROUP_TOKENS))[:, 0]
        within = torch.searchsorted(members.cumsum(1), target - (ends - sums).gather(1, group))
        tokens = (group * GROUP_TOKENS + within).clamp(max=size - 1)
        return torch.where(draw > 0, tokens, best[:, None])[:, 0]

    def _send(self, array: Any) -> Tensor:
        return to_device(array, self._logits.device)


def _settings(choice: Choice, size: int) -> tuple[float, ...]:
    """A draw of zero marks a greedy row."""
    if choice.sampling.is_greedy:
        return 1.0, size, 1, 0, 0
    temperature, top_k, top_p, min_p = choice.sampling
    return temperature, top_k if 0 < top_k < size else size, top_p, min_p, choice.draws[0]


def _chosen(results: dict[str, Any], at: int, choice: Choice) -> Chosen:
    if choice.top_logprobs is None:
        return Chosen(results["tokens"][at])
    pairs = zip(results["top_ids"][at], results["top_logprobs"][at], strict=True)
    likeliest = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[: choice.top_logprobs]
    return Chosen(results["tokens"][at], results["logprobs"][at], likeliest)


def _or(token: int | None, default: int) -> int:
    return default if token is None else token
