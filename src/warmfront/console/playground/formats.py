"""A lesson's Messages request, as each provider would be sent it."""

from collections.abc import Callable

from warmfront.apis.api import Provider
from warmfront.prompt.jsontext import Fields

MODELS = {
    Provider.ANTHROPIC: "claude-sonnet-4-6",
    Provider.BEDROCK: "global.anthropic.claude-sonnet-4-6",
    Provider.OPENAI: "gpt-5",
    Provider.GEMINI: "gemini-2.5-flash",
}


def _converse(body: Fields) -> Fields:
    def blocks(texts: list[Fields]) -> list[Fields]:
        found = []
        for block in texts:
            found.append({"text": block["text"]})
            if marker := block.get("cache_control"):
                found.append({"cachePoint": marker | {"type": "default"}})
        return found

    tools = [
        _declared(tool, "inputSchema", {"json": tool["input_schema"]}) for tool in body["tools"]
    ]
    return {
        "modelId": MODELS[Provider.BEDROCK],
        "system": blocks(body["system"]),
        "messages": [turn | {"content": blocks(turn["content"])} for turn in body["messages"]],
        "toolConfig": {"tools": [{"toolSpec": tool} for tool in tools]},
    }


def _chat(body: Fields) -> Fields:
    turns = [{"role": "developer", "content": body["system"]}, *body["messages"]]
    return {
        "model": MODELS[Provider.OPENAI],
        "messages": [turn | {"content": _texts(turn["content"], type="text")} for turn in turns],
        "tools": [{"type": "function", "function": each} for each in _functions(body)],
    }


def _gemini(body: Fields) -> Fields:
    return {
        "model": MODELS[Provider.GEMINI],
        "systemInstruction": {"parts": _texts(body["system"])},
        "contents": [
            {"role": turn["role"].replace("assistant", "model"), "parts": _texts(turn["content"])}
            for turn in body["messages"]
        ],
        "tools": [{"functionDeclarations": _functions(body)}],
    }


def _texts(blocks: list[Fields], **fields: str) -> list[Fields]:
    return [fields | {"text": block["text"]} for block in blocks]


def _functions(body: Fields) -> list[Fields]:
    return [_declared(tool, "parameters", tool["input_schema"]) for tool in body["tools"]]


def _declared(tool: Fields, field: str, schema: Fields) -> Fields:
    return {"name": tool["name"], "description": tool["description"], field: schema}


FORMATS: dict[Provider, Callable[[Fields], Fields]] = {
    Provider.ANTHROPIC: lambda body: {"model": MODELS[Provider.ANTHROPIC], **body},
    Provider.BEDROCK: _converse,
    Provider.OPENAI: _chat,
    Provider.GEMINI: _gemini,
}
