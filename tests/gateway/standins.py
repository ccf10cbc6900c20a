"""Providers that check signatures and bill by the documented rules, with no code of ours."""

import hashlib
import hmac
import json
import re
import struct
import time
import zlib
from urllib.parse import quote

from support.reference_provider import Provider

JSON = [("content-type", "application/json")]
AWS_KEYS = {"AKIDPROFILE": "profile-secret", "AKIDCLIENT": "client-secret"}


class Billing(Provider):
    def __call__(self, visit):
        visit.answer(200, json.dumps(self.answer(visit.target, "", visit.body)), JSON)


class Bedrock(Provider):
    refuses_markers = False

    def __init__(self, region="us-east-1"):
        super().__init__()
        self.region = region

    def __call__(self, visit):
        visit.signer = signer_of(visit, self.region)
        if visit.signer is None:
            return visit.answer(403, '{"message": "The request signature does not match."}', JSON)
        if self.refuses_markers and b"cache" in visit.body:
            return visit.answer(400, '{"message": "This model has no prompt caching."}', JSON)
        body = self.answer(visit.target, "", visit.body)
        if not visit.target.endswith("-stream"):
            return visit.answer(200, json.dumps(body), JSON)
        events = {"messageStart": {"role": "assistant"}, "metadata": {"usage": body["usage"]}}
        return visit.answer(200, b"".join(aws_event(*each) for each in events.items()))


def signer_of(visit, region):
    """The key's id, if its Signature Version 4 is right."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    key_id, scope, names, signature = re.fullmatch(pattern, visit.headers["authorization"]).groups()
    fields = "".join(f"{name}:{visit.headers[name]}\n" for name in names.split(";"))
    digest = hashlib.sha256(visit.body).hexdigest()
    request = "\n".join([visit.command, quote(visit.target), "", fields, names, digest])
    digest = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{AWS_KEYS[key_id]}".encode()
    for step in (
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{visit.headers['x-amz-date']}\n{scope}\n{digest}",
    ):
        key = hmac.digest(key, step.encode(), "sha256")
    right = key.hex() == signature and "host" in names and f"/{region}/bedrock/" in scope
    return key_id if right else None


def aws_event(kind, payload):
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


class Gemini:
    """Flash's prices. Storage is billed for all the time that was asked for."""

    INPUT_USD, READ_USD, STORAGE_USD_S = 0.3e-6, 0.03e-6, 1e-6 / 3600
    HEAD = ("systemInstruction", "tools", "toolConfig")

    def __init__(self):
        self.now_s, self.upkeep_usd, self.input_usd = time.time(), 0.0, 0.0
        self.caches, self.prompts, self.implicit_tokens = {}, [], 0

    def __call__(self, visit):
        body = json.loads(visit.body or "{}")
        name = body.get("cachedContent") or visit.target.split("/", 2)[2]
        cache = self.caches.get(name)
        if "cachedContents/" in name and (cache is None or cache["until_s"] <= self.now_s):
            return visit.answer(403, '{"error": {"message": "CachedContent not found"}}', JSON)
        if visit.command == "DELETE":
            answer = self.caches.pop(name) and {}
        elif visit.command == "PATCH":
            answer = self._keep(name, body["ttl"])
        elif name == "cachedContents" and not self._ends_with_the_user(body):
            return visit.answer(400, '{"error": {"message": "End on a user turn."}}', JSON)
        elif name == "cachedContents":
            assert body["model"] == "models/gemini-2.5-flash"
            name, tokens = f"cachedContents/c{len(self.prompts)}", self._tokens(body)
            self.caches[name] = {"body": body, "tokens": tokens, "until_s": self.now_s}
            self.upkeep_usd += tokens * self.INPUT_USD
            answer = self._keep(name, body["ttl"])
        elif cache and not body.keys().isdisjoint(self.HEAD):
            return visit.answer(400, '{"error": {"message": "Move it to CachedContent."}}', JSON)
        else:
            answer = self._generate(body, cache["body"] if cache else {})
        return visit.answer(200, json.dumps(answer), JSON)

    def _keep(self, name, ttl):
        cache, until_s = self.caches[name], self.now_s + float(ttl.removesuffix("s"))
        self.upkeep_usd += cache["tokens"] * (until_s - cache["until_s"]) * self.STORAGE_USD_S
        cache["until_s"] = until_s
        usage = {"totalTokenCount": cache["tokens"]}
        return {"name": name, "model": cache["body"]["model"], "usageMetadata": usage}

    def _generate(self, body, held):
        whole = {name: each[name] for each in (held, body) for name in self.HEAD if name in each}
        self.prompts.append(whole | {"contents": held.get("contents", []) + body["contents"]})
        tokens, read = self._tokens(self.prompts[-1]), self._tokens(held) or self.implicit_tokens
        self.input_usd += (tokens - read) * self.INPUT_USD + read * self.READ_USD
        usage = {"promptTokenCount": tokens, "cachedContentTokenCount": read}
        return {"modelVersion": "gemini-2.5-flash", "usageMetadata": usage}

    @staticmethod
    def _ends_with_the_user(body):
        last = body.get("contents", [{"role": "user"}])[-1]
        return last["role"] == "user" and "functionResponse" not in json.dumps(last)

    @staticmethod
    def _tokens(body):
        turns = [body.get("systemInstruction") or {"parts": []}, *body.get("contents", [])]
        return sum(len(part.get("text", "")) // 4 for turn in turns for part in turn["parts"])
