"""Small logs as other programs write them. Each call is (uncached, read, written, output)."""

import json
from datetime import UTC, datetime

MODEL = "claude-sonnet-4-6"
START_S = 1_780_308_000


def iso(seconds):
    return datetime.fromtimestamp(START_S + seconds, UTC).isoformat()


def ms(seconds):
    return (START_S + seconds) * 1000


def claude_usage(call):
    names = ("input", "cache_read_input", "cache_creation_input", "output")
    return {f"{name}_tokens": count for name, count in zip(names, call, strict=True)}


def claude_code(n, at_s, call, text="", session="s"):
    own = {"sessionId": session, "cwd": "/home/ada/shop", "timestamp": iso(at_s)}
    message = {"id": f"msg_{session}{n:020}", "model": MODEL, "usage": claude_usage(call)}
    return [
        own | {"type": "user", "uuid": f"u{n}", "message": {"role": "user", "content": text}},
        own | {"type": "assistant", "uuid": f"a{n}", "parentUuid": f"u{n}", "message": message},
    ]


def claude_trace(n, at_s, call, text="", session="s"):
    body = {"model": MODEL, "messages": [{"role": "user", "content": text or "Hi"}]}
    message = {"id": f"msg_{session}{n:020}", "model": MODEL, "usage": claude_usage(call)}
    sent = {"timestamp": START_S + at_s, "method": "POST", "url": "https://a.invalid/v1/messages"}
    answer = {"timestamp": START_S + at_s + 1, "status_code": 200, "body": message}
    return [{"request": sent | {"body": body}, "response": answer, "logged_at": iso(at_s + 2)}]


def codex_line(at_s, kind, **payload):
    return {"timestamp": iso(at_s), "type": kind, "payload": payload}


def codex_usage(call):
    uncached, read, written, output = call
    usage = {"input_tokens": uncached + read + written, "cached_input_tokens": read}
    return usage | {"cache_write_input_tokens": written, "output_tokens": output}


def codex(n, at_s, call, text="", session="s", effort="low"):
    info = {"last_token_usage": codex_usage(call), "total_token_usage": {"total_tokens": n + 1}}
    meta = codex_line(
        at_s, "session_meta", id=session, cwd="/home/ada/shop", model_provider="openai"
    )
    return [
        *([] if n else [meta]),
        codex_line(at_s, "turn_context", model="gpt-5.6-terra", effort=effort),
        codex_line(at_s, "response_item", type="message", role="user", content=text),
        codex_line(at_s + 2, "response_item", type="function_call"),
        codex_line(at_s + 8, "response_item", type="function_call_output"),
        codex_line(at_s + 8, "event_msg", type="token_count", info=info),
    ]


def gemini_cli(n, at_s, call, text="", session="s"):
    uncached, read, _, output = call
    tokens = {"input": uncached + read - 1, "tool": 1, "cached": read}
    tokens |= {"output": output - 2, "thoughts": 2}
    message = {"id": f"{session}{n}", "type": "gemini", "timestamp": iso(at_s), "content": text}
    return [
        *([] if n else [{"sessionId": session, "projectHash": "ab" * 32}]),
        message | {"tokens": None},
        message | {"tokens": tokens, "model": "gemini-2.5-flash"},
    ]


def pi(n, at_s, call, text="", session="s"):
    usage = dict(zip(("input", "cacheRead", "cacheWrite", "output"), call, strict=True))
    message = {"role": "assistant", "provider": "anthropic", "model": MODEL, "usage": usage}
    entry = {
        "type": "message",
        "id": f"{n:08}",
        "parentId": f"{n - 1:08}",
        "timestamp": iso(at_s + 3),
    }
    return [
        *([] if n else [{"type": "session", "version": 3, "id": session, "cwd": "/home/ada/shop"}]),
        entry | {"message": message | {"timestamp": ms(at_s), "content": text}},
    ]


def opencode(n, at_s, call, text="", session="s"):
    uncached, read, written, output = call
    tokens = {"input": uncached, "output": output - 2, "reasoning": 2, "total": sum(call)}
    tokens["cache"] = {"read": read, "write": written}
    info = {"role": "assistant", "sessionID": session, "providerID": "anthropic", "modelID": MODEL}
    info |= {"time": {"created": ms(at_s)}, "tokens": tokens, "path": {"cwd": "/home/ada/shop"}}
    parts = [{"type": "text", "text": text}, {"type": "step-finish", "tokens": tokens}]
    return [{"info": {"id": session}, "messages": [{"info": info, "parts": parts}]}]


def litellm(n, at_s, call, text="", session="s"):
    uncached, read, written, output = call
    usage = {"prompt_tokens": uncached + read + written, "completion_tokens": output}
    usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    usage["prompt_tokens_details"] = {"cached_tokens": read, "cache_creation_tokens": written}
    return [
        {
            "request_id": f"chatcmpl-{session}{n:020}",
            "call_type": "acompletion",
            "startTime": iso(at_s),
            "cache_hit": "None",
            "model": MODEL,
            "custom_llm_provider": "anthropic",
            "session_id": session,
            "metadata": json.dumps({"usage_object": usage, "user_api_key_alias": "shop"}),
            "response": {"choices": [{"message": {"content": text}}]},
            "proxy_server_request": "{}",
        }
    ]


def span(span_id, at_s, values, parent="", trace="t"):
    kinds = {int: "intValue", str: "stringValue"}
    attributes = [{"key": k, "value": {kinds[type(v)]: str(v)}} for k, v in values.items()]
    fields = {"traceId": trace, "spanId": span_id, "parentSpanId": parent, "attributes": attributes}
    fields["startTimeUnixNano"] = str((START_S + at_s) * 10**9)
    return {"resourceSpans": [{"scopeSpans": [{"spans": [fields]}]}]}


def otel(n, at_s, call, text="", session="s"):
    uncached, read, written, output = call
    outer = {"gen_ai.request.model": MODEL, "gen_ai.conversation.id": session}
    outer["gen_ai.usage.input_tokens"] = uncached + read + written
    outer["gen_ai.usage.output_tokens"] = output
    inner = outer | {"gen_ai.input.messages": text, "gen_ai.usage.cache_read.input_tokens": read}
    inner["gen_ai.usage.cache_creation.input_tokens"] = written
    trace = f"{session}{n}"
    return [
        span("c", at_s, inner, "b", trace),
        span("b", at_s, {}, "a", trace),
        span("a", at_s, outer, "", trace),
    ]


def langfuse(n, at_s, call, text="", session="s"):
    uncached, read, written, output = call
    usage = {"input": uncached, "input_cached_tokens": read, "input_cache_creation_5m": written}
    usage |= {"output": output - 2, "output_reasoning": 2, "total": sum(call)}
    own = {"traceId": session, "startTime": iso(at_s), "model": MODEL, "usageDetails": usage}
    return [own | {"id": f"g{n}", "type": "GENERATION", "input": text}, own | {"type": "AGENT"}]


def batch(n, at_s, call, text="", session="s"):
    message = {"id": f"{session}{n}", "model": MODEL, "usage": claude_usage(call), "content": text}
    return [{"custom_id": "same", "result": {"type": "succeeded", "message": message}}]


def usage_export(n, at_s, call, text="", session="s"):
    uncached, read, written, output = call
    row = {"uncached_input_tokens": uncached, "cache_read_input_tokens": read, "model": MODEL}
    row |= {"cache_creation": {"ephemeral_5m_input_tokens": written}, "output_tokens": output}
    bucket = {"starting_at": iso(60 * n), "ending_at": iso(60 * n + 60)}
    return [{"data": [bucket | {"results": [row | {"workspace_id": session}]}]}]


WRITERS = {
    each.__name__: each
    for each in (
        *(claude_code, claude_trace, codex, gemini_cli, pi, opencode),
        *(litellm, otel, langfuse, batch, usage_export),
    )
}
