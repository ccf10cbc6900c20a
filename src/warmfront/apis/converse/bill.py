"""Reads the usage of Converse."""

from warmfront.apis.fields import objects_at, token_count
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields


def read_bill(usage: Fields) -> Bill | None:
    """`inputTokens` leaves out reads and writes. Nova and invocation logs say `TokenCount`."""
    if usage.get("inputTokens") is None and usage.get("inputTokenCount") is None:
        return None

    def count(name: str) -> int:
        return token_count(usage, f"{name}Tokens") or token_count(usage, f"{name}TokenCount")

    written, details = count("cacheWriteInput"), objects_at(usage, "cacheDetails")
    long = min(written, sum(token_count(d, "inputTokens") for d in details if d.get("ttl") == "1h"))
    counts = Usage(count("input"), count("cacheReadInput"), written - long, long, count("output"))
    counts_writes = any(name.startswith("cacheWrite") for name in usage)
    return Bill(counts, splits_lifetimes=bool(details), counts_writes=counts_writes)
