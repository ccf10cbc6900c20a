"""The answers, streams and errors of Converse. Only text is written."""

from warmfront.apis.answer import (
    Answer,
    BlockStop,
    Delta,
    Finished,
    Started,
    Update,
)
from warmfront.apis.errors import ApiError
from warmfront.apis.fields import objects_at, token_count
from warmfront.apis.frames import aws_frame
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields


def read_bill(usage: Fields) -> Bill | None:
    """`inputTokens` leaves out reads and writes. Nova and invocation logs say `TokenCount`."""
    if "inputTokens" not in usage and "inputTokenCount" not in usage:
        return None

    def count(name: str) -> int:
        return token_count(usage, f"{name}Tokens") or token_count(usage, f"{name}TokenCount")

    written, details = count("cacheWriteInput"), objects_at(usage, "cacheDetails")
    long = min(written, sum(token_count(d, "inputTokens") for d in details if d.get("ttl") == "1h"))
    counts = Usage(count("input"), count("cacheReadInput"), written - long, long, count("output"))
    return Bill(counts, splits_lifetimes=bool(details))


def error_body(error: ApiError) -> Fields:
    return {"message": str(error)}


def whole(answer: Answer) -> Fields:
    message = {"role": "assistant", "content": [{"text": answer.text}]}
    return {"output": {"message": message}, **_stop(answer), **_metadata(answer.usage)}


def stream(answer: Answer, update: Update) -> bytes:
    place = {"contentBlockIndex": len(answer.blocks) - 1}
    match update:
        case Started():
            return aws_frame("messageStart", {"role": "assistant"})
        case Delta(text):
            return aws_frame("contentBlockDelta", {**place, "delta": {"text": text}})
        case BlockStop():
            return aws_frame("contentBlockStop", place)
        case Finished():
            stop = aws_frame("messageStop", _stop(answer))
            return stop + aws_frame("metadata", _metadata(answer.usage))
    return b""


def _stop(answer: Answer) -> Fields:
    return {"stopReason": answer.stop and answer.stop.reason}


def _metadata(usage: Usage) -> Fields:
    writes = (("1h", usage.long_write_tokens), ("5m", usage.short_write_tokens))
    counts = {
        "inputTokens": usage.uncached_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.prompt_tokens + usage.output_tokens,
        "cacheReadInputTokens": usage.read_tokens,
        "cacheWriteInputTokens": usage.written_tokens,
        "cacheDetails": [{"ttl": ttl, "inputTokens": size} for ttl, size in writes if size],
    }
    return {"usage": counts, "metrics": {"latencyMs": 0}}
