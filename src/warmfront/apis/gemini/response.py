"""The answers, streams and errors of Gemini. Only text is written."""

from warmfront.apis.answer import (
    Answer,
    Finished,
    Update,
)
from warmfront.apis.errors import ApiError
from warmfront.apis.frames import sse
from warmfront.prompt.jsontext import Fields


def error_body(error: ApiError) -> Fields:
    return {"error": {"code": error.status, "message": str(error)}}


def whole(answer: Answer) -> Fields:
    usage, content = answer.usage, {"role": "model", "parts": [{"text": answer.text}]}
    return {
        "candidates": [{"content": content, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": usage.prompt_tokens,
            "cachedContentTokenCount": usage.read_tokens,
            "candidatesTokenCount": usage.output_tokens,
            "totalTokenCount": usage.prompt_tokens + usage.output_tokens,
        },
        "modelVersion": answer.model,
        "responseId": answer.id,
    }


def stream(answer: Answer, update: Update) -> bytes:
    """Each event has the shape of a whole answer, and one may hold it all."""
    return sse(whole(answer)) if isinstance(update, Finished) else b""
