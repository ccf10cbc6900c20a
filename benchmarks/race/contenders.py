"""Each contender's flags, and how it is asked. The peers get the prompt already rendered."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.race.client import Chat, Completion, Contender, Setup
from benchmarks.serve.prompts import MARKER, MODEL

OURS = "warmfront"
# What warmfront sets aside for a request, beyond its context.
_RESERVE_TOKENS = 640


_LLAMA_FLAGS = {
    "model.path": "--model",
    "port": "--port",
    "n_parallel": "--parallel",
    "n_ctx": "--ctx-size",
    "cpuparams.n_threads": "--threads",
    "cpuparams_batch.n_threads": "--threads-batch",
    "cache_ram_mib": "--cache-ram",
    "slot_save_path": "--slot-save-path",
    "flash_attn_type": "--flash-attn",
    "speculative.ngram_simple.size_n": "--spec-ngram-simple-size-n",
    "speculative.ngram_simple.size_m": "--spec-ngram-simple-size-m",
}
_LLAMA_SWITCHES = {"kv_unified": ["--kv-unified"], "drafts": ["--spec-type", "ngram-simple"]}


def llama_command(setup: Setup, flags: dict[str, Any]) -> list[object]:
    """`flags` are named as the wheel's attributes are."""
    flags = {"model.path": str(setup.weights), **flags}
    if setup.llama_server is None:
        return [sys.executable, "-m", "benchmarks.race.servers", "llama", json.dumps(flags)]
    words: list[object] = [setup.llama_server, "--host", "127.0.0.1", "--gpu-layers", 999]
    if setup.engine == "torch":
        words += ["--batch-size", 2048, "--ubatch-size", 2048]  # Its best on a GPU.
    for name, value in flags.items():
        words += (
            [_LLAMA_FLAGS[name], value] if name in _LLAMA_FLAGS else _LLAMA_SWITCHES[name] * value
        )
    return words


class Warmfront(Contender):
    def command(self) -> list[object]:
        words = [*self.setup.serve_command, "--port", self.port, "--state-dir", self.folder / "s"]
        words += ["--min-tokens", 64]  # As the peers do, it caches a short prompt too.
        if self.needs.memory_tokens:
            working = self.needs.context_tokens + _RESERVE_TOKENS
            words += ["--context", self.needs.context_tokens, "--cache-disk", "8GiB"]
            words += ["--host-memory", 0]
            words += ["--working-memory", working * self.setup.token_bytes]
            words += [
                "--cache-memory",
                (self.needs.memory_tokens - working) * self.setup.token_bytes,
            ]
        return words

    def complete(self, chat: Chat, max_tokens: int) -> Completion:
        marker = MARKER if chat.marked else {}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}]}
            for role, text in chat.messages
        ]
        if chat.grows:
            messages[-2]["content"][0] |= marker
        body = {"system": [{"type": "text", "text": chat.system, **marker}], "messages": messages}
        body |= {"model": MODEL, "max_tokens": max_tokens, "temperature": 0}
        answer = self.call("/v1/messages", body)
        usage = answer["usage"]
        return Completion(
            "".join(block["text"] for block in answer["content"]),
            sum(count for name, count in usage.items() if name.endswith("input_tokens")),
            usage["output_tokens"],
        )


class LlamaDefault(Contender):
    """llama-server's defaults, which are four slots in one pool, within the job's memory."""

    def command(self) -> list[object]:
        return llama_command(self.setup, {"port": self.port, **self.flags()})

    def flags(self) -> dict[str, Any]:
        flags = {"n_parallel": 4, "kv_unified": True}
        if self.needs.memory_tokens:
            flags |= {"n_ctx": self.needs.memory_tokens, "cache_ram_mib": 0}
        return flags

    def complete(self, chat: Chat, max_tokens: int, **fields: Any) -> Completion:
        body = {"prompt": chat.text(), "n_predict": max_tokens, "temperature": 0, **fields}
        answer = self.call("/completion", body)
        return Completion(answer["content"], answer["tokens_evaluated"], answer["tokens_predicted"])


class LlamaTuned(LlamaDefault):
    """With n-gram drafts, and a client that manages the slots through their files.

    A chat that loses its slot, or meets a restart, is saved and later restored. A burst's document
    is computed once and restored into a slot for each question.
    """

    def __init__(self, *arguments: Any, flash: bool | None = None) -> None:
        super().__init__(*arguments)
        # Flash attention prefills faster, but checks a draft more slowly.
        self._flash = not self.needs.copies if flash is None else flash
        self._slot_count = self.needs.held_chats or self.needs.at_once
        self._slots: dict[Chat, int] = {}  # The least recently used first.
        self._files: dict[Chat, str] = {}

    def flags(self) -> dict[str, Any]:
        return {
            "n_parallel": self._slot_count,
            "n_ctx": self._slot_count * self.needs.context_tokens,
            "cache_ram_mib": 0,  # Files hold more, and outlive a restart.
            "slot_save_path": f"{self.folder}/",
            "flash_attn_type": int(self._flash),
            "speculative.ngram_simple.size_n": 4 if self.needs.copies else 12,
            "speculative.ngram_simple.size_m": 24 if self.needs.copies else 16,
            "drafts": True,
        }

    def complete(self, chat: Chat, max_tokens: int) -> Completion:
        slot = self._take_slot(chat) if chat.grows else self._slots.get(chat, 0)
        return super().complete(chat, max_tokens, id_slot=slot, samplers=["top_k"], top_k=1)

    def share(self, chats: Sequence[Chat]) -> None:
        shared = Chat(chats[0].system, messages=[("user", "")]).text()
        self.call("/completion", {"prompt": shared, "n_predict": 0, "id_slot": 0})
        self._file("save", 0, "shared")
        self._slots = {chat: slot for slot, chat in enumerate(chats)}
        for slot in range(1, len(chats)):
            self._file("restore", slot, "shared")

    def save(self) -> None:
        while self._slots:
            self._evict()

    def _take_slot(self, chat: Chat) -> int:
        slot = self._slots.pop(chat, None)
        if slot is None:
            slot = self._evict() if len(self._slots) == self._slot_count else len(self._slots)
            if chat in self._files:
                self._file("restore", slot, self._files[chat])
        self._slots[chat] = slot
        return slot

    def _evict(self) -> int:
        chat = next(iter(self._slots))
        slot = self._slots.pop(chat)
        self._file("save", slot, self._files.setdefault(chat, f"chat-{len(self._files)}"))
        return slot

    def _file(self, action: str, slot: int, name: str) -> None:
        self.call(f"/slots/{slot}?action={action}", {"filename": name})


class GenAiFront(Contender):
    """OpenVINO GenAI with prefix caching. It has no way to keep state over a restart."""

    def __init__(self, *arguments: Any, lookup: bool = True) -> None:
        super().__init__(*arguments)
        self._draft_tokens = lookup * (10 if self.needs.copies else 3)

    def command(self) -> list[object]:
        flags = {
            "path": str(self.setup.weights),
            "port": self.port,
            "precision": self.setup.precision,
        }
        flags |= {"memory_tokens": self.needs.memory_tokens or 32_768}
        flags |= {"draft_tokens": self._draft_tokens}
        return [sys.executable, "-m", "benchmarks.race.servers", "genai", json.dumps(flags)]

    def complete(self, chat: Chat, max_tokens: int) -> Completion:
        return Completion(*self.call("/", {"prompt": chat.text(), "max_tokens": max_tokens}))


USUAL = {
    OURS: Warmfront,
    "genai": GenAiFront,
    "genai-no-lookup": partial(GenAiFront, lookup=False),  # Faster where little is copied.
    "llama-tuned": LlamaTuned,
    "llama-default": LlamaDefault,
}
# For checking that the usual flags are still each peer's best.
CONTENDERS = USUAL | {
    "llama-flash": partial(LlamaTuned, flash=True),
    "llama-no-flash": partial(LlamaTuned, flash=False),
}
