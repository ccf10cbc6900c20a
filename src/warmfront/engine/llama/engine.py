"""The llama.cpp engine, for GPUs, quantised weights and more architectures.

States live in our pages, in main memory. To run, a state needs one of a few *slots*: a sequence in
llama.cpp's own memory. So idle prefixes never slow attention down, their number is not limited,
and a token is always in the cell of its position, which keeps the arithmetic repeatable.

Copying between the two is put off for as long as it can be:

- A slot keeps its tokens after its state closes. A state that continues them takes the slot over,
  and copies nothing.
- Tokens past a state's `saved` exist only in its `slot`. They go to its pages when they are about
  to be needed elsewhere, overwritten or left behind by a sliding window. On a CPU they also go in
  idle time. On a GPU that would be a long copy of the whole slot, which a request might wait for.
- A recurrent state is the exception. It is copied out by a snapshot, and back in by every hit.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from warmfront.engine.base import (
    CPU_LIBRARY_COSTS,
    GPU_COSTS,
    EngineInfo,
    Feed,
    Hardware,
    Repeatability,
    State,
)
from warmfront.engine.llama.context import BATCH_TOKENS, Append, LlamaContext, LlamaModel, quantise
from warmfront.engine.llama.state import SAMPLE_TOKENS, StateFormat, learn_format
from warmfront.engine.page_memory import PAGE_TOKENS, Bytes, PagedEngine, token_bytes
from warmfront.engine.sampling import ArrayRows
from warmfront.errors import InputError
from warmfront.models.conversions import convert_once
from warmfront.models.gguf_export import as_gguf
from warmfront.models.model import Model
from warmfront.models.user_cache import digest_of, progress

logger = logging.getLogger(__name__)

_MAX_SLOTS = 8
# Kernels take rows in groups of up to 16, and BLAS takes over from 32.
_TRIAL_CUTS = (0, 2, 5, 12, 41)
# To keep one question's work while the next overwrites it, the whole slot would have to be copied.
_GPU_COSTS = GPU_COSTS._replace(least_spare_tokens=BATCH_TOKENS, guess_share=0.02, draft_tokens=128)


@dataclass(eq=False)
class _Slot:
    sequence: int
    lineage: dict[object, int] = field(default_factory=dict)
    writer: "_StateRecord | None" = None
    unsaved: "set[_StateRecord]" = field(default_factory=set)
    used_s: float = 0.0


@dataclass(eq=False)
class _StateRecord:
    """Where a state's tokens are: the first `saved` in its pages, and the rest in `slot`."""

    state: State
    lineage: dict[object, int] = field(default_factory=dict)
    """Each writer that produced some of the tokens, in order, and where its tokens end."""
    writer_id: object = field(default_factory=object)
    saved: int = 0
    slot: _Slot | None = None

    def is_in(self, slot: _Slot) -> bool:
        """Whether the slot's tokens start with all of ours."""
        return all(slot.lineage.get(writer, 0) >= end for writer, end in self.lineage.items())


class LlamaEngine(PagedEngine):
    """Implements `Engine`."""

    def __init__(
        self,
        model: Model,
        pool_bytes: int,
        working_bytes: int,
        context_tokens: int,
        hardware: Hardware,
    ) -> None:
        path = _weights_file(model, hardware.weight_bits)
        rounding = [hardware.weight_bits] if hardware.weight_bits in (4, 8) else []
        with progress(f"Loading {model.name}"):
            weights = LlamaModel(path, hardware)
            sample = _probe(model, weights, 1, 256)[1]
            per_token, per_slot = token_bytes(sample.shapes) or 1, sample.recurrent_bytes
            # llama.cpp fills all of this at once, and a model's whole context may take 40 GB.
            context_tokens = min(context_tokens, max((working_bytes - per_slot) // per_token, 1))
            count = min(
                max(working_bytes // (per_slot + context_tokens * per_token), 1), _MAX_SLOTS
            )
            self._context, self._format = _probe(model, weights, count, context_tokens)
            exact = weights.is_dense_on_cpu(model.architecture) and _ignores_cuts(self._context)
        if count < _MAX_SLOTS:
            advice = "To run more, lower --context or raise --working-memory."
            logger.info("Requests run %d at a time. %s", count, advice)
        super().__init__(self._format.shapes, pool_bytes, self._format.recurrent_bytes)
        self._slots = [_Slot(sequence) for sequence in range(count)]
        self._records: dict[State, _StateRecord] = {}
        self._window_tokens = weights.window_tokens
        self._is_exact, self._on_gpu = exact, weights.on_gpu
        longest = min(BATCH_TOKENS, weights.window_tokens or BATCH_TOKENS)
        self.info = EngineInfo(
            fingerprint=digest_of(
                model.fingerprint, self._context.arithmetic, self._format.caches, *rounding
            ),
            page_tokens=PAGE_TOKENS,
            page_bytes=self._page_bytes,
            chunk_tokens=1 << (longest.bit_length() - 1),
            max_running=count,
            repeatability=Repeatability.EXACT_PREFILL if exact else Repeatability.SAME_CUTS,
            costs=_GPU_COSTS if weights.on_gpu else CPU_LIBRARY_COSTS,
            recurrent_pages=self._recurrent_pages,
        )

    def open(self, prefix: State | None = None) -> State:
        return self._track(super().open(prefix), prefix)

    def snapshot(self, state: State, length: int) -> State:
        return self._track(super().snapshot(state, length), state)

    def close(self, state: State) -> None:
        super().close(state)
        self._leave_slot(self._records.pop(state))

    def run(self, feeds: Sequence[Feed]) -> ArrayRows:
        records = [self._records[feed.state] for feed in feeds]
        slots = [self._assign_slot(record) for record in records]
        appends = []
        for feed, slot in zip(feeds, slots, strict=True):
            start, chunk = feed.state.length, self.info.chunk_tokens
            last_chunk = (start + len(feed.tokens) - 1) // chunk
            if self._window_tokens and any(r.saved // chunk < last_chunk for r in slot.unsaved):
                self._save(slot)
            # A lone token would get the decoding kernels, which round differently.
            padded = len(feed.tokens) == 1 and not feed.decoding and self._is_exact
            appends.append(Append(slot.sequence, start, feed.tokens, feed.logit_rows, padded))
        self.extend((feed.state, len(feed.tokens)) for feed in feeds)
        # llama.cpp batches only sequences that come in order.
        appends.sort(key=lambda append: append.sequence)
        results = self._context.decode(appends)
        for record, slot in zip(records, slots, strict=True):
            record.lineage[record.writer_id] = slot.lineage[record.writer_id] = record.state.length
            slot.unsaved.add(record)
        logits = {append.sequence: each for append, each in zip(appends, results, strict=True)}
        return ArrayRows(np.array([row for x in slots for row in logits[x.sequence]]))

    def export(self, state: State, start: int, stop: int) -> bytes:
        self._make_saved(self._records[state])
        return super().export(state, start, stop)

    def restore(self, state: State, data: bytes, tokens: int) -> None:
        record = self._records[state]
        self._make_saved(record)
        super().restore(state, data, tokens)
        self._leave_slot(record)
        record.saved = record.lineage[record.writer_id] = state.length

    def tidy(self) -> bool:
        for slot in self._slots:
            if slot.unsaved and not slot.writer and not self._on_gpu:
                self._save(slot)
                return True
        return super().tidy()

    def _fetch_recurrent(self, state: State, target: Bytes) -> bool:
        record = self._records[state]
        if not record.slot or record.slot.writer is not record:
            return False
        target[:] = self._context.save(record.slot.sequence, partial=True)[-target.size :]
        return True

    def _track(self, state: State, source: State | None) -> State:
        record = self._records[state] = _StateRecord(state)
        if source is None or not state.length:
            return state
        parent = self._records[source]
        for writer, end in parent.lineage.items():
            record.lineage[writer] = min(end, state.length)
            if end >= state.length:
                break
        record.saved = min(parent.saved, state.length)
        if parent.slot and record.saved < state.length:
            record.slot = parent.slot
            parent.slot.unsaved.add(record)
        return state

    def _assign_slot(self, record: _StateRecord) -> _Slot:
        """The slot in which a state runs, filled with its tokens."""
        if record.slot and record.slot.writer is record:
            return record.slot
        idle = [slot for slot in self._slots if not slot.writer]
        if not idle:
            raise ValueError(f"more than {len(self._slots)} states are running")
        slot = min(idle, key=lambda slot: (not record.is_in(slot), slot.used_s))
        state = record.state
        recurrent = self._read_recurrent(state) if self._recurrent_pages and state.length else None
        # A partial load would replace a window too.
        reusable = record.is_in(slot) and (recurrent is None or not self._window_tokens)
        kept = state.length if reusable else 0
        if record.slot is not slot:
            self._make_saved(record)
        if any(other.state.length > kept for other in slot.unsaved):
            self._save(slot)
        slot.lineage = {}
        if kept and recurrent is not None:
            self._context.load(slot.sequence, self._format.frame_partial(recurrent), partial=True)
        self._context.truncate(slot.sequence, kept)
        if kept < state.length:
            self._load(slot, state, recurrent)
        slot.lineage, slot.writer, slot.used_s = dict(record.lineage), record, time.monotonic()
        record.slot = slot
        return slot

    def _leave_slot(self, record: _StateRecord) -> None:
        if slot := record.slot:
            slot.unsaved.discard(record)
            if slot.writer is record:
                slot.writer = None
        record.slot = None

    def _make_saved(self, record: _StateRecord) -> None:
        if record.slot and record in record.slot.unsaved:
            self._save(record.slot)

    def _save(self, slot: _Slot) -> None:
        planes = list(self._format.split(self._context.save(slot.sequence)))
        for record in slot.unsaved:
            # Not the state's length, which a failed run leaves too long.
            length = max(record.lineage.values())
            for plane, rows in zip(self._planes, planes, strict=True):
                first, last = (
                    (position - rows.start) * plane.shape.token_bytes
                    for position in (record.saved, length)
                )
                if first < 0:
                    raise RuntimeError("the sliding window passed tokens that were not saved")
                plane.write(record.state.pages, record.saved, rows.data[:, first:last])
            record.saved = length
        slot.unsaved.clear()

    def _load(self, slot: _Slot, state: State, recurrent: Bytes | None) -> None:
        saved = self._format.frame(state.length, recurrent)
        for plane, rows in zip(self._planes, self._format.split(saved), strict=True):
            rows.data[:] = plane.read(state.pages, 0, state.length)
        self._context.load(slot.sequence, saved)


def _weights_file(model: Model, bits: int | None) -> Path:
    source = as_gguf(model)
    if bits is None or bits == 16:
        return source

    def write(folder: Path) -> None:
        quantise(source, folder / "model.gguf", bits)

    # A conversion's folder is named by all that went into it.
    origin = source.parent.name if model.path.is_dir() else None
    return convert_once(model, None, "gguf", [origin, bits], write) / "model.gguf"


def _probe(
    model: Model, weights: LlamaModel, sequences: int, context_tokens: int
) -> tuple[LlamaContext, StateFormat]:
    """A new context, and the format of its saved sequences."""
    advice = "Choose another model."
    if kind := weights.unsupported_kind():
        raise InputError(
            f"{model.name} is {kind} model ({model.architecture}), whose state cannot be cached. "
            f"{advice}"
        )
    context = LlamaContext(weights, sequences, context_tokens)
    context.decode([Append(0, 0, [0] * SAMPLE_TOKENS)])
    partial = context.save(0, partial=True).tobytes() if weights.is_recurrent else None
    state_format = learn_format(context.save(0).tobytes(), partial)
    context.truncate(0, 0)
    if not state_format:
        raise InputError(
            f"llama.cpp keeps the state of {model.name} ({model.architecture}) in a form that "
            f"warmfront cannot share. {advice}"
        )
    return context, state_format


def _ignores_cuts(context: LlamaContext) -> bool:
    """Whether a prompt leaves the same bytes whole and in pieces, as with most kinds of weights.

    A hit then takes one pass, and not one for each block of its tail.
    """
    results = set()
    for cuts in (_TRIAL_CUTS, (0, _TRIAL_CUTS[-1])):
        for start, stop in pairwise(cuts):
            context.decode([Append(0, start, range(start, stop))])
        results.add(context.save(0).tobytes())
        context.truncate(0, 0)
    return len(results) == 1
