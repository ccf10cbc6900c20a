"""Whether an error may be the fault of what the gateway changed.

If so the original is sent. That is not free: Azure bills a prompt that its filter refuses.
"""

import re

from warmfront.apis.codings import Decoder
from warmfront.apis.fields import RecordError
from warmfront.gateway.wire import WholeResponse, header

STATUSES = (400, 403, 413, 422)
"""Bedrock answers 403 to a marker on a model that cannot cache."""
CACHE_GONE = 404

_READ_BYTES = 2**16
_OURS = re.compile(rb"cach(?:e|ing)|breakpoint|\bttl\b", re.IGNORECASE)
_OTHER_CAUSES = (
    r"content[_ ](?:filter|policy|management)|responsibleai|guardrail|moderation|invalid_prompt",
    r"context[_ ](?:length|window|limit)|(?:prompt|input) is too long|too many (?:input )?tokens",
    r"exceeds the maximum number of tokens|string_above_max_length",
    r"max_(?:completion_|output_)?tokens|temperature|top_p\b|tool_use_id|tool_call_id",
    r"credit balance|billing|quota|usage limit",
    r"api[_ ]key|security token|signature|not authorized|permission_error",
    r"model_not_found|invalid model|model identifier is invalid",
)
_OTHER = re.compile("|".join(_OTHER_CAUSES).encode(), re.IGNORECASE)


def may_be_ours(error: WholeResponse) -> bool:
    """True unless it plainly names another cause, and says nothing of caching."""
    try:
        text = Decoder(header(error.headers, b"content-encoding")).decode(error.body)[:_READ_BYTES]
    except RecordError:
        return True
    return bool(_OURS.search(text)) or not _OTHER.search(text)
