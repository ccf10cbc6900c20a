"""A small retrieval app with the commonest caching fault. docs/guides/cut-a-bill.md fixes it."""

import anthropic

# These stand for your instructions and your documents.
RULES = "".join(f"Rule {n}: answer from the articles, briefly and politely.\n" for n in range(400))
ARTICLES = {
    topic: "".join(
        f"Step {n} of {topic}: open the {topic} page and follow it.\n" for n in range(50)
    )
    for topic in (
        "returns",
        "delivery",
        "payment",
        "warranty",
        "accounts",
        "sizes",
        "gifts",
        "repairs",
    )
}


def answer(client: anthropic.Anthropic, topic: str) -> anthropic.types.Message:
    found = ARTICLES[topic]
    return client.messages.create(
        model="claude-sonnet-4-6",
        max_tokens=200,
        system=[{"type": "text", "text": found + RULES, "cache_control": {"type": "ephemeral"}}],
        messages=[{"role": "user", "content": f"Tell me about {topic}."}],
    )


if __name__ == "__main__":
    with anthropic.Anthropic() as client:
        for topic in ARTICLES:
            answer(client, topic)
