"""Reads the usage of the Responses API."""

from warmfront.apis.openai_chat.bill import inclusive_bill
from warmfront.cache.bill import Bill
from warmfront.prompt.jsontext import Fields


def read_bill(usage: Fields) -> Bill | None:
    if usage.get("input_tokens_details") is None or usage.get("input_tokens") is None:
        return None
    return inclusive_bill(usage, "input_tokens", "output_tokens")
