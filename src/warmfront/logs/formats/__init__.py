"""The log formats, a module for each."""

from warmfront.logs.formats.base import LogFormat
from warmfront.logs.formats.bedrock import BedrockLog
from warmfront.logs.formats.cassette import Cassette
from warmfront.logs.formats.claude_code import Transcript
from warmfront.logs.formats.har import Har
from warmfront.logs.formats.native import Native

FORMATS: tuple[type[LogFormat], ...] = (Native, Transcript, Har, Cassette, BedrockLog)
"""The first that recognises a record reads it."""
