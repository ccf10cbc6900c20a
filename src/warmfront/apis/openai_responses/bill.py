"""Reads the usage of the Responses API."""

from warmfront.apis.openai_chat.bill import count_usage
from warmfront.cache.bill import Bill
from warmfront.prompt.jsontext import Fields


def read_bill(usage: Fields) -> Bill | None:
    if usage.get("input_tokens_details") is None:
        return None
    return Bill(count_usage(usage, "input_tokens", "output_tokens"), splits_lifetimes=False)
