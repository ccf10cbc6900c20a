"""How an entry is split for the tiers below the engine's pages: host memory and disk.

A segment holds up to 512 tokens. It is named by the workspace and every token up to its end, so the
entries of a conversation share segments. A recurrent model's entry ends with one more, of no
tokens, which holds its recurrent state.
"""

import itertools
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from warmfront.engine.base import EngineInfo
from warmfront.engine.images import IDENTIFYING_TOKENS
from warmfront.server.cuts import cuts_matter, cuts_within
from warmfront.server.jobs import Tokens
from warmfront.server.store.quota import Units

FORMAT_VERSION = 1
SEGMENT_TOKENS = 512
# Each turn of a conversation writes the last segment again, so those at the end are short.
_TAIL_SEGMENT_TOKENS = 128


class Segment(NamedTuple):
    name: str
    start: int
    stop: int

    @property
    def is_recurrent(self) -> bool:
        """Whether it holds no tokens, but the recurrent state after `stop` of them."""
        return self.start == self.stop

    def lies_in(self, start: int, stop: int) -> bool:
        return self.stop == stop if self.is_recurrent else start <= self.start < stop


def identity_of(fingerprint: str) -> bytes:
    return f"warmfront-kv-{FORMAT_VERSION}\n{fingerprint}\n".encode()


def segments_of(workspace: str, tokens: Tokens, info: EngineInfo) -> tuple[Segment, ...]:
    chain = sha256(identity_of(info.fingerprint) + sha256(workspace.encode()).digest())
    segments, length = [], len(tokens.ids)
    tail = length - length % SEGMENT_TOKENS
    # Where cuts matter, only a place at which every prompt is cut can end a shared segment.
    step = SEGMENT_TOKENS if cuts_matter(info) else _TAIL_SEGMENT_TOKENS
    starts = [*range(0, tail, SEGMENT_TOKENS), *range(tail, length, step)]
    for start, stop in itertools.pairwise([*starts, length]):
        chain.update(sha256(tokens.ids[start:stop].tobytes()).digest())
        if tokens.ids[stop - 1] < 0:  # It may hold too little of an image to identify it.
            following = tokens.ids[stop : stop + IDENTIFYING_TOKENS]
            chain.update(following[following < 0].tobytes())
        if (cuts := cuts_within(tokens, start, stop, info)) is not None:
            chain.update(sha256(cuts.tobytes()).digest())
        segments.append(Segment(f"{chain.hexdigest()}.kv", start, stop))
    if info.recurrent_pages:
        chain.update(b"recurrent")
        segments.append(Segment(f"{chain.hexdigest()}.kv", length, length))
    return tuple(segments)


def pages_of(segment: Segment, info: EngineInfo) -> int:
    return -(-(segment.stop - segment.start) // info.page_tokens) or info.recurrent_pages


def units_of(segments: Iterable[Segment], info: EngineInfo, overhead_bytes: int = 0) -> Units:
    return {each.name: pages_of(each, info) * info.page_bytes + overhead_bytes for each in segments}
