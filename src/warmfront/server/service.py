"""Puts a server together: model, engine, store, scheduler and the thread that runs them."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from warmfront.apis.api import Provider
from warmfront.cache.catalog import Catalog
from warmfront.cache.rules import Rules
from warmfront.chat.base import ChatFormat
from warmfront.chat.formats import load_chat_format
from warmfront.engine.base import Engine, Feed, Hardware
from warmfront.engine.hardware import memory_budgets
from warmfront.engine.loader import (
    EngineKind,
    borrowed_tokenizer,
    find_model,
    image_reader,
    load_engine,
)
from warmfront.errors import InputError
from warmfront.models.model import Model
from warmfront.monitor import CacheView, LiveEntry
from warmfront.server.jobs import JobRunner
from warmfront.server.planning.days import CachedDays
from warmfront.server.planning.planner import Planner
from warmfront.server.scheduling.admission import pages_at_most
from warmfront.server.scheduling.scheduler import Scheduler
from warmfront.server.scheduling.worker import EngineThread
from warmfront.server.side_stores import DEFAULT_SIDE_BYTES, SideStores
from warmfront.server.store.disk import Disk, delete_expired
from warmfront.server.store.entries import Store

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Its rules are the automatic caching that OpenAI clients expect.
_AUTOMATIC_MODEL = "gpt-4o"
_LONG_RETENTION_S = 24 * 3600

KeyGroups = Mapping[bytes, str | None]
"""By the digest of each allowed key, its workspace's name, or None for one of its own."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `warmfront serve`."""

    state_dir: Path
    model: str = DEFAULT_MODEL
    engine: EngineKind | None = None
    """None picks one that can run the model on this machine."""
    hardware: Hardware = Hardware()  # noqa: RUF009 (it is immutable)
    host: str = "127.0.0.1"
    keys: KeyGroups | None = None
    allow_origins: tuple[str, ...] = ()
    context_tokens: int | None = None
    min_tokens: int = Rules().min_tokens
    cache_memory_bytes: int | None = None
    working_memory_bytes: int | None = None
    """None leaves these two to the engine."""
    cache_disk_bytes: int = 0
    max_queue: int = 256
    auto_cache: bool = False
    strict_cache: bool = False
    drafts: bool = True
    side_memory_bytes: int = DEFAULT_SIDE_BYTES
    served_name: str | None = None
    """What responses call the model, in place of its own name."""
    clock: Callable[[], float] = time.time

    @property
    def side_stores(self) -> SideStores:
        return SideStores(self.side_memory_bytes, self.strict_cache, self.auto_cache)


@dataclass(frozen=True)
class Backend(ABC):
    """What the HTTP side needs: a `Service` in this process, or replicas elsewhere."""

    settings: Settings
    model_name: str
    context_tokens: int
    rules: dict[Provider, Rules]
    planner: Planner
    worker: JobRunner

    @abstractmethod
    def cache_view(self) -> CacheView: ...

    async def is_ready(self) -> bool:
        return True


@dataclass(frozen=True)
class Service(Backend):
    worker: EngineThread
    store: Store
    engine: Engine

    def cache_view(self) -> CacheView:
        info = self.engine.info
        entries = [
            LiveEntry(
                stored.key,
                stored.workspace,
                self.model_name,
                stored.length,
                stored.reads,
                entry.ttl_s,
                entry.expires_s,
                stored.length * info.page_bytes // info.page_tokens
                + info.recurrent_pages * info.page_bytes,
                "memory" if stored.state or stored.host_segments else "disk",
            )
            for stored, entry in self.store.listing()
        ]
        disk, host = self.store.disk, self.store.host
        memory_bytes = self.store.memory.used_bytes + (host.used_bytes if host else 0)
        prefills = self.worker.scheduler.prefills().values()
        return CacheView(entries, memory_bytes, disk.used_bytes if disk else None, list(prefills))


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    model, kind = find_model(settings.model, settings.engine, settings.hardware)
    chat = chat_format(model, kind)
    context_tokens = settings.context_tokens or model.context_tokens
    if context_tokens > model.context_tokens:
        raise InputError(f"--context: {model.name} takes at most {model.context_tokens} tokens.")
    budgets = settings.cache_memory_bytes, settings.working_memory_bytes
    engine = load_engine(model, kind, *budgets, context_tokens, settings.hardware)
    pool_bytes = engine.total_pages * engine.info.page_bytes
    cache_bytes, _ = memory_budgets(*budgets, pool_bytes if engine.info.on_device else None)
    context_tokens = _context_that_fits(engine, cache_bytes, settings, context_tokens)
    _warm_up(engine)
    room = cache_bytes // engine.info.page_bytes * engine.info.page_tokens
    logger.info("The engine is %s.", kind)
    logger.info("The context is %d tokens. The cache has room for %d tokens.", context_tokens, room)
    if recurrent_tokens := engine.info.recurrent_pages * engine.info.page_tokens:
        logger.info("Each entry's snapshot takes the room of %d tokens.", recurrent_tokens)
    rules = _rules(settings.min_tokens)
    with ExitStack() as stack:
        folder, disk = settings.state_dir / "kv", None
        delete_expired(folder, settings.clock())
        if settings.cache_disk_bytes:
            disk = Disk(folder, settings.cache_disk_bytes, engine.info)
            stack.callback(disk.close)
        store = Store(engine, cache_bytes, disk, settings.side_stores)
        store.recover(settings.clock())
        scheduler = Scheduler(engine, store, settings.clock, drafts=settings.drafts)
        worker = EngineThread(scheduler, store)
        stack.callback(worker.close)
        days = CachedDays(settings.clock, settings.side_stores.days_bytes)
        for stored, entry in store.listing():
            if stored.day:
                days.note([stored.key, *stored.aliases], stored.day, entry.ttl_s, entry.used_s)
        planner = Planner(
            chat, model.name, context_tokens, rules, days, engine.info, settings.side_stores
        )
        name = settings.served_name or model.name
        yield Service(settings, name, context_tokens, rules, planner, worker, store, engine)


def chat_format(model: Model, kind: EngineKind) -> ChatFormat:
    return load_chat_format(model, image_reader(model, kind), borrowed_tokenizer(model))


def _rules(min_tokens: int) -> dict[Provider, Rules]:
    marked = Rules(min_tokens=min_tokens)
    automatic = Catalog().rules(Provider.OPENAI, _AUTOMATIC_MODEL)
    automatic = replace(
        automatic,
        min_tokens=min_tokens,
        short_ttl_s=marked.short_ttl_s,
        long_ttl_s=_LONG_RETENTION_S,
        unread_tail_tokens=0,
    )
    return {Provider.ANTHROPIC: marked, Provider.OPENAI: automatic}


def _context_that_fits(
    engine: Engine, cache_bytes: int, settings: Settings, wanted_tokens: int
) -> int:
    """The longest request that can run while the cache is full."""
    info = engine.info
    pages = engine.total_pages - cache_bytes // info.page_bytes
    tokens = (pages - pages_at_most(1, 1, info)) * info.page_tokens
    if tokens >= wanted_tokens:
        return wanted_tokens
    needed_gib = pages_at_most(wanted_tokens, 1, info) * info.page_bytes / 2**30 + 0.1
    advice = f"{wanted_tokens} tokens of context need --working-memory {needed_gib:.1f}GiB"
    if settings.context_tokens or tokens <= 0:
        raise InputError(f"{advice}.")
    logger.warning("The context is cut to %d tokens: %s.", tokens, advice)
    return tokens


def _warm_up(engine: Engine) -> None:
    """The first passes set up kernels and read the weights in. No request should pay for that."""
    state = engine.open()
    engine.run([Feed(state, [0] * 8, decoding=False, want_logits=True)])
    engine.run([Feed(state, [0], decoding=True, want_logits=True)])
    engine.close(state)
