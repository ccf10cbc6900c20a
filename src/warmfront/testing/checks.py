"""Assertions whose failures say why the cache missed."""

from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.results import Miss
from warmfront.testing.provider import Call, FakeProvider


def assert_hit(provider: FakeProvider, *, at_least: float = 0.0) -> None:
    """The last call read from the cache: `at_least` this share of its prompt, from 0 to 1."""
    __tracebackhide__ = True
    call = _last_call(provider)
    usage = call.usage
    if not usage.read_tokens or usage.read_tokens < at_least * usage.prompt_tokens:
        miss = _misses(provider).get(call)
        reason = _describe(miss) if miss else "No earlier call left more of its prompt to read."
        raise AssertionError(
            f"The last call read {usage.read_tokens:,} of {usage.prompt_tokens:,} tokens. {reason}"
        )


def assert_miss(provider: FakeProvider) -> None:
    """The last call read nothing from the cache."""
    __tracebackhide__ = True
    if read_tokens := _last_call(provider).usage.read_tokens:
        raise AssertionError(f"The last call read {read_tokens:,} tokens from the cache.")


def assert_nothing_lost(provider: FakeProvider, *, after: int = 0) -> None:
    """Every call past the first `after` was served, and read all that it could have reused."""
    __tracebackhide__ = True
    _last_call(provider)
    misses = _misses(provider)
    faults = [
        f"Call {number}: {call.error or _describe(misses[call])}"
        for number, call in enumerate(provider.calls[after:], after + 1)
        # The tool runner asks for a thread once, and does without.
        if (call.error and "thread" not in call.body) or call in misses
    ]
    if faults:
        raise AssertionError("\n".join(faults))


def _last_call(provider: FakeProvider) -> Call:
    __tracebackhide__ = True
    if not provider.calls:
        raise AssertionError("No request has reached the provider.")
    if (call := provider.calls[-1]).error:
        raise AssertionError(f"The last call was refused: {call.error}")
    return call


def _misses(provider: FakeProvider) -> dict[Call, Miss]:
    analyser = Analyser(Catalog(provider.rules))
    return {
        call: miss
        for call in provider.calls
        if call.exchange and (miss := analyser.observe(call.exchange).miss)
    }


def _describe(miss: Miss) -> str:
    place = f" at {miss.path}" if miss.path else ""
    change = f" ({miss.before!r} became {miss.after!r})" if miss.before or miss.after else ""
    return f"{miss.cause}{place}{change} lost {miss.lost_tokens:,} tokens. {miss.fix}"
