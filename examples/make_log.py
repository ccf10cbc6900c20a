"""Write day.jsonl.gz: one made-up day of four applications that share a Claude workspace.

No provider was called. Usage is modelled, at four characters a token, by the small cache below,
which shares no code with warmfront so that the report has something independent to agree with.
"""

import gzip
import json
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from random import Random

MIDNIGHT = datetime(2026, 11, 17, tzinfo=UTC)
HOUR_S = 3600
MARKER = {"type": "ephemeral"}
HOUR_MARKER = {"type": "ephemeral", "ttl": "1h"}
MIN_TOKENS = {"claude-sonnet-5": 1024, "claude-opus-5": 512, "claude-haiku-4-5": 4096}
FIRST_TOKEN_S = 2.5

GOODS = ["frames", "wheels", "helmets", "lights", "locks", "saddles", "tyres", "panniers"]
POLICIES = [
    "Unused {} may be returned within 30 days, and are refunded to the card that paid for them.",
    "If {} arrive damaged, ask for one photograph and send a replacement by the next courier.",
    "The warranty on {} lasts two years. It covers faults in making, and leaves out wear.",
    "When {} are out of stock, give the restocking date and offer the nearest model in stock.",
    "Never promise a delivery day for {} that the courier's tracking does not show.",
]
QUESTIONS = [
    "My order of {} has not moved since Friday. Where is it?",
    "Can I swap the {} for another size?",
    "The {} came with a scratch. What can you do?",
    "When will the {} be back in stock?",
    "Does the warranty cover these {}?",
]
MODULES = ["cart", "checkout", "stock", "courier", "refunds", "invoices", "search", "accounts"]
CLAUSES = [
    "The Supplier shall deliver the {} to the Buyer's warehouse within the agreed lead time.",
    "Title in the {} passes to the Buyer on payment, and risk passes on delivery.",
    "The Buyer may reject {} that do not match the approved sample, at the Supplier's cost.",
]


def text(words, marker=None):
    return {"type": "text", "text": words} | ({"cache_control": marker} if marker else {})


def tool(name, purpose):
    schema = {"type": "object", "properties": {"target": {"type": "string"}}}
    advice = " Call it once for each target, and report its result without guessing."
    return {"name": name, "description": purpose + advice * 3, "input_schema": schema}


def numbered(sentences, count):
    lines = [sentence.format(goods) for goods in GOODS for sentence in sentences]
    return "\n".join(f"- {lines[index % len(lines)]}" for index in range(count))


def request(model, tools, system, messages):
    """The newest block is marked, as an agent loop should."""
    *earlier, last = messages
    content = [*last["content"][:-1], last["content"][-1] | {"cache_control": MARKER}]
    body = {"model": model, "max_tokens": 2048, "tools": tools, "system": system}
    return body | {"messages": [*earlier, last | {"content": content}]}


def support_chats(random):
    """Healthy, but for a release that puts the time in the system prompt from 13:00 to 16:30."""
    tools = [tool("find_order", "Look up an order."), tool("refund", "Refund an order.")]
    handbook = "You answer the customers of a bicycle shop.\n" + numbered(POLICIES, 180)
    for chat in range(70):
        now_s = 6 * HOUR_S + chat * 830 + random.uniform(0, 400)
        goods, order, messages = random.choice(GOODS), random.randrange(10**5, 10**6), []
        for question in random.sample(QUESTIONS, random.randint(3, 5)):
            asked = f"Order {order}: {question.format(goods)}"
            messages.append({"role": "user", "content": [text(asked)]})
            clock = f"The time is {MIDNIGHT + timedelta(seconds=now_s):%Y-%m-%d %H:%M:%S} UTC.\n"
            prefix = clock if 13 * HOUR_S <= now_s < 16.5 * HOUR_S else ""
            system = [text(prefix + handbook, HOUR_MARKER)]
            yield now_s, "end_turn", request("claude-sonnet-5", tools, system, messages)
            answer = random.choice(POLICIES).format(goods)
            messages.append({"role": "assistant", "content": [text(answer)]})
            now_s += random.uniform(20, 110)


def coding_sessions(random):
    """Some are healthy. One pauses twice, one trims old results, one has its tools shuffled."""
    names = ["read_file", "edit_file", "run_tests", "search_code", "list_files", "open_ticket"]
    rules = "".join(f"Run the tests of `{name}` after each edit to it.\n" for name in MODULES * 12)
    system = [text(f"You work on a shop's Python code.\n{rules}", HOUR_MARKER)]
    faults = [None, "pauses", None, "trims", None, "shuffles", None]
    for session, fault in enumerate(faults):
        now_s = 8.5 * HOUR_S + session * 3100 + random.uniform(0, 400)
        tools = [tool(name, f"{name.replace('_', ' ').capitalize()}.") for name in names]
        task = f"Ticket {4100 + session}: speed up the {MODULES[session]} module."
        messages = [{"role": "user", "content": [text(task)]}]
        for step in range(random.randint(16, 22)):
            if fault == "pauses" and step in (8, 14):
                now_s += random.uniform(500, 900)
            if fault == "shuffles" and step in (7, 11, 15):
                tools = [*tools[1:], tools[0]]
            if fault == "trims" and step >= 12:
                old = messages[2 * (step - 11)]["content"][0]
                cut = old | {"content": old["content"][:160] + "\n[output trimmed]"}
                messages[2 * (step - 11)] = {"role": "user", "content": [cut]}
            yield now_s, "tool_use", request("claude-opus-5", tools, system, messages)
            messages += read_file(f"toolu_{session}{step:02}", random)
            now_s += random.uniform(8, 70)


def read_file(call_id, random):
    module = random.choice(MODULES)
    source = f"def load_{module}(db, key):\n    return db.fetch('{module}', key)\n\n\n"
    call = {"type": "tool_use", "id": call_id, "name": "read_file", "input": {"target": module}}
    listing = f"# shop/{module}.py\n" + source * random.randint(30, 130)
    result = {"type": "tool_result", "tool_use_id": call_id, "content": listing}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def contract_reviews(random):
    """Six questions about one contract go out at once, before any answer has cached it."""
    topics = ["payment", "liability", "termination", "delivery", "warranty", "renewal"]
    for number, hour in enumerate([2, 10.4, 18.2]):
        contract = f"Supply agreement {71 + number}\n" + numbered(CLAUSES, 520)
        for lane, topic in enumerate(topics):
            body = {
                "model": "claude-opus-5",
                "max_tokens": 2048,
                "system": [text(contract, MARKER)],
                "messages": [{"role": "user", "content": f"Summarise the terms on {topic}."}],
            }
            yield hour * HOUR_S + lane * random.uniform(0.1, 0.2), "end_turn", body


def ticket_triage(random):
    """Its marked instructions are shorter than the model's minimum."""
    system = [
        text("Name the policy that a ticket falls under.\n" + numbered(POLICIES, 130), MARKER)
    ]
    for ticket in range(60):
        asked = random.choice(QUESTIONS).format(random.choice(GOODS))
        messages = [{"role": "user", "content": f"Ticket {9000 + ticket}: {asked}"}]
        body = {"model": "claude-haiku-4-5", "max_tokens": 64, "system": system}
        yield 22.5 * HOUR_S + ticket * 25, "end_turn", body | {"messages": messages}


def prefixes(body):
    """For each block, the key and size of the prompt up to it, and its marker."""
    blocks = [*body.get("tools", []), *body["system"]]
    for message in body["messages"]:
        content = message["content"]
        blocks += [text(content)] if isinstance(content, str) else content
    key, tokens = body["model"], 0
    for block in blocks:
        encoded = json.dumps({name: block[name] for name in block if name != "cache_control"})
        key, tokens = sha256((key + encoded).encode()).hexdigest(), tokens + len(encoded) // 4
        yield key, tokens, block.get("cache_control")


def bill(body, now_s, entries):
    """`entries` maps a key to when it becomes readable, when it was last used, and its lifetime."""
    blocks = list(prefixes(body))
    marked = [i for i, block in enumerate(blocks) if block[2]]
    marked = [i for i in marked if blocks[i][1] >= MIN_TOKENS[body["model"]]]
    read = 0
    for index in {i for end in marked for i in range(max(end - 19, 0), end + 1)}:
        key, tokens, _ = blocks[index]
        ready_s, used_s, ttl_s = entries.get(key, (0, 0, 0))
        if ready_s <= now_s < used_s + ttl_s:
            read, entries[key] = max(read, tokens), (ready_s, now_s, ttl_s)
    cached, written = read, {300: 0, HOUR_S: 0}
    for key, tokens, marker in (blocks[index] for index in marked):
        if tokens > cached:
            ttl_s = HOUR_S if marker == HOUR_MARKER else 300
            written[ttl_s], cached = written[ttl_s] + tokens - cached, tokens
            entries[key] = (now_s + FIRST_TOKEN_S, now_s, ttl_s)
    return {
        "input_tokens": blocks[-1][1] - cached + 3,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": cached - read,
        "cache_creation": {
            "ephemeral_5m_input_tokens": written[300],
            "ephemeral_1h_input_tokens": written[HOUR_S],
        },
    }


def lines():
    """One application after another, as when their logs are joined with `cat`."""
    random = Random(17)
    applications = [support_chats, coding_sessions, contract_reviews, ticket_triage]
    calls = [call for application in applications for call in application(random)]
    entries = {}
    in_time_order = sorted(range(len(calls)), key=lambda index: calls[index][0])
    bills = {index: bill(calls[index][2], calls[index][0], entries) for index in in_time_order}
    for index, (now_s, stop_reason, body) in enumerate(calls):
        start = MIDNIGHT + timedelta(seconds=now_s)
        usage = bills[index] | {"output_tokens": random.randint(8, body["max_tokens"] // 8 + 20)}
        yield {
            "time": f"{start:%Y-%m-%dT%H:%M:%S.%fZ}",
            "first_token_time": f"{start + timedelta(seconds=FIRST_TOKEN_S):%Y-%m-%dT%H:%M:%S.%fZ}",
            "request": body,
            "response": {"model": body["model"], "stop_reason": stop_reason, "usage": usage},
        }


if __name__ == "__main__":
    log = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines())
    Path(__file__).with_name("day.jsonl.gz").write_bytes(gzip.compress(log.encode(), mtime=0))
