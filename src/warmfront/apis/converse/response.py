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
from warmfront.apis.frames import aws_frame
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields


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
