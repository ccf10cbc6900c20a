"""A Messages body in each provider's wire format, billed by a naive model of that provider."""

import json

from tests.cache.reference import NaiveCache, flatten, listed

CLOSING_TOKENS = 3
OUTPUT_TOKENS = 50


class Anthropic:
    def __init__(self):
        self.cache = NaiveCache()

    def record(self, body):
        return {"request": body}

    def answer(self, body, start_s, visible_s):
        uncached, read, short, long = self.cache.send(body, start_s, visible_s)
        usage = {
            "input_tokens": uncached + CLOSING_TOKENS,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": short + long,
            "cache_creation": {"ephemeral_1h_input_tokens": long},
            "output_tokens": OUTPUT_TOKENS,
        }
        return {"model": body["model"], "usage": usage}


class Invoke(Anthropic):
    action = "invoke"

    def __init__(self):
        self.cache = NaiveCache(runs=())

    def record(self, body):
        model = f"global.anthropic.{body['model']}"
        url = f"https://bedrock.invalid/model/{model}/{self.action}"
        return {"url": url, "request": self.translate(body)}

    def translate(self, body):
        rest = {name: value for name, value in body.items() if name != "model"}
        return {"anthropic_version": "bedrock-2023-05-31", **rest}


class Converse(Invoke):
    action = "converse"

    def translate(self, body):
        config = {"tools": self.blocks(body.get("tools", []))}
        if choice := body.get("tool_choice"):
            config["toolChoice"] = {"tool": {"name": choice["name"]}}
        messages = [{**each, "content": self.blocks(each["content"])} for each in body["messages"]]
        system = self.blocks(body.get("system", []))
        return {"toolConfig": config, "system": system, "messages": messages}

    def blocks(self, content):
        found = []
        for block in listed(content):
            match block.get("type"):
                case "text":
                    found.append({"text": block["text"]})
                case "tool_use":
                    call = {"toolUseId": block["id"], "name": block["name"]}
                    found.append({"toolUse": {**call, "input": block["input"]}})
                case "tool_result":
                    texts = [{"text": block["content"]}]
                    result = {"toolUseId": block["tool_use_id"], "content": texts}
                    found.append({"toolResult": result})
                case _:
                    found.append({"toolSpec": declaration(block, "inputSchema")})
            if marker := block.get("cache_control"):
                found.append({"cachePoint": {**marker, "type": "default"}})
        return found

    def answer(self, body, start_s, visible_s):
        uncached, read, short, long = self.cache.send(body, start_s, visible_s)
        usage = {
            "inputTokens": uncached + CLOSING_TOKENS,
            "cacheReadInputTokens": read,
            "cacheWriteInputTokens": short + long,
            "cacheDetails": [{"ttl": "1h", "inputTokens": long}],
            "outputTokens": OUTPUT_TOKENS,
        }
        return {"usage": usage}


class TokenCache:
    """Any prefix of an earlier prompt can be read, down to the token, for half an hour."""

    def __init__(self, min_tokens, step_tokens):
        self.min_tokens, self.step_tokens, self.entries = min_tokens, step_tokens, {}

    def send(self, body, start_s, visible_s):
        """Return (prompt, read)."""
        tokens = []
        for identity, count, kind, _ in flatten({**body, "tool_choice": None}):
            block = json.loads(identity)[-1]
            words = block["text"].split(" ") if kind == "text" else [identity] * count
            tokens += words[:count]
        key, read = body["model"], 0
        for end in range(self.step_tokens, len(tokens) + 1, self.step_tokens):
            key = hash((key, *tokens[end - self.step_tokens : end]))
            since_s, used_s = self.entries.get(key, (visible_s, start_s))
            if start_s >= used_s + 1800:
                since_s = visible_s
            if since_s <= start_s and end >= self.min_tokens:
                read = end
            self.entries[key] = since_s, start_s
        return len(tokens) + CLOSING_TOKENS, read


class Chat:
    """OpenAI before explicit caching."""

    model = "gpt-4.1"

    def __init__(self):
        self.cache = TokenCache(1024, 128)

    def name(self, body):
        return body["model"].replace("claude-sonnet-4-6", self.model)

    def record(self, body):
        messages = [{"role": "system", "content": each["text"]} for each in listed(body["system"])]
        for message in body["messages"]:
            calls = []
            for block in listed(message["content"]):
                if block["type"] == "text":
                    messages.append({"role": message["role"], "content": block["text"]})
                elif block["type"] == "tool_use":
                    function = {"name": block["name"], "arguments": json.dumps(block["input"])}
                    calls.append({"id": block["id"], "type": "function", "function": function})
                else:
                    result = {"tool_call_id": block["tool_use_id"], "content": block["content"]}
                    messages.append({"role": "tool", **result})
            if calls:
                messages.append({"role": "assistant", "content": None, "tool_calls": calls})
        tools = [{"type": "function", "function": declaration(t)} for t in body.get("tools", [])]
        return {"request": {"model": self.name(body), "tools": tools, "messages": messages}}

    def answer(self, body, start_s, visible_s):
        prompt, read = self.cache.send(body, start_s, visible_s)
        usage = {"prompt_tokens": prompt, "completion_tokens": OUTPUT_TOKENS}
        usage["prompt_tokens_details"] = {"cached_tokens": read}
        return {"model": self.name(body), "usage": usage}


class Responses(Chat):
    """OpenAI with breakpoints: its own on the newest message, and ours in the system prompt."""

    model = "gpt-5.6-sol"

    def __init__(self):
        self.cache = NaiveCache(lookback=10**6, ttls_s={"5m": 1800, "1h": 1800})

    def record(self, body):
        items = []
        for message in ({"role": "developer", "content": body["system"]}, *body["messages"]):
            items += [self.item(message["role"], block) for block in listed(message["content"])]
        tools = [{"type": "function", **declaration(tool)} for tool in body.get("tools", [])]
        options = {"prompt_cache_options": {"mode": "explicit"}} if body.get("explicit") else {}
        return {"request": {"model": self.name(body), "tools": tools, "input": items, **options}}

    def item(self, role, block):
        if block["type"] == "tool_use":
            call = {"call_id": block["id"], "name": block["name"]}
            return {"type": "function_call", **call, "arguments": json.dumps(block["input"])}
        if block["type"] == "tool_result":
            result = {"call_id": block["tool_use_id"], "output": block["content"]}
            return {"type": "function_call_output", **result}
        part = {"type": "input_text", "text": block["text"]}
        if role == "developer" and "cache_control" in block:
            part["prompt_cache_breakpoint"] = {"mode": "explicit"}
        return {"role": role, "content": [part]}

    def answer(self, body, start_s, visible_s):
        newest = {} if body.get("explicit") else {"cache_control": {}}
        body = {**body, "tool_choice": None, **newest}
        uncached, read, written, _ = self.cache.send(body, start_s, visible_s)
        usage = {
            "input_tokens": uncached + read + written + CLOSING_TOKENS,
            "input_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
            "output_tokens": OUTPUT_TOKENS,
        }
        return {"model": self.name(body), "usage": usage}


class Gemini(Chat):
    model = "gemini-2.5-flash"

    def __init__(self):
        self.cache = TokenCache(2048, 16)

    def record(self, body):
        contents = [
            {
                "role": message["role"].replace("assistant", "model"),
                "parts": list(map(self.part, listed(message["content"]))),
            }
            for message in body["messages"]
        ]
        request = {
            "tools": [{"functionDeclarations": list(map(declaration, body.get("tools", [])))}],
            "systemInstruction": {"parts": list(map(self.part, listed(body["system"])))},
            "contents": contents,
        }
        url = f"https://gemini.invalid/v1beta/models/{self.name(body)}:generateContent"
        return {"url": url, "request": request}

    def part(self, block):
        if block["type"] == "tool_use":
            return {"functionCall": {"name": block["name"], "args": block["input"]}}
        if block["type"] == "tool_result":
            return {"functionResponse": {"name": "tool_0", "response": {"out": block["content"]}}}
        return {"text": block["text"]}

    def answer(self, body, start_s, visible_s):
        prompt, read = self.cache.send(body, start_s, visible_s)
        usage = {"promptTokenCount": prompt, "cachedContentTokenCount": read}
        usage["candidatesTokenCount"] = OUTPUT_TOKENS
        return {"modelVersion": self.name(body), "usageMetadata": usage}


def declaration(tool, schema="parameters"):
    return {"name": tool["name"], "description": tool["description"], schema: tool["input_schema"]}


WIRES = {
    "anthropic": Anthropic,
    "invoke": Invoke,
    "converse": Converse,
    "chat": Chat,
    "responses": Responses,
    "gemini": Gemini,
}
