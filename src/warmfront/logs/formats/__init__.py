"""The log formats, a module for each."""

from warmfront.logs.formats.base import LogFormat
from warmfront.logs.formats.batch import BatchResults
from warmfront.logs.formats.bedrock import BedrockLog
from warmfront.logs.formats.cassette import Cassette
from warmfront.logs.formats.claude_code import Transcript
from warmfront.logs.formats.claude_trace import ClaudeTrace
from warmfront.logs.formats.codex import Rollout
from warmfront.logs.formats.gemini_cli import GeminiChat
from warmfront.logs.formats.har import Har
from warmfront.logs.formats.langfuse import Langfuse
from warmfront.logs.formats.litellm import LiteLlmLog
from warmfront.logs.formats.native import Native
from warmfront.logs.formats.opencode import Opencode
from warmfront.logs.formats.otel import Spans
from warmfront.logs.formats.pi import PiSession
from warmfront.logs.formats.usage_export import UsageExport

FORMATS: tuple[type[LogFormat], ...] = (
    ClaudeTrace,
    LiteLlmLog,
    BatchResults,
    Native,
    Rollout,
    Langfuse,
    GeminiChat,
    PiSession,
    Transcript,
    Opencode,
    Spans,
    UsageExport,
    Har,
    Cassette,
    BedrockLog,
)
"""The first that recognises a record reads it. Those before `Native` have a field of its own."""
