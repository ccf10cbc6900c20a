"""Assertions whose failures say why the cache missed."""

from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.fixes import BY_PATTERN
from warmfront.diagnosis.results import Diagnosis, Pattern, Verdict
from warmfront.testing.provider import Call, FakeProvider


def assert_hit(provider: FakeProvider, *, at_least: float = 0.0) -> None:
    """The last call's verdict is `hit`, and it read `at_least` this share of its prompt."""
    __tracebackhide__ = True
    call = _last_call(provider)
    usage, fault = call.usage, _fault(call, _diagnoses(provider).get(call))
    if fault or not usage.read_tokens or usage.read_tokens < at_least * usage.prompt_tokens:
        reason = fault or "No earlier call left more of its prompt to read."
        raise AssertionError(
            f"The last call read {usage.read_tokens:,} of {usage.prompt_tokens:,} tokens. {reason}"
        )


def assert_miss(provider: FakeProvider) -> None:
    """The last call read nothing from the cache."""
    __tracebackhide__ = True
    if read_tokens := _last_call(provider).usage.read_tokens:
        raise AssertionError(f"The last call read {read_tokens:,} tokens from the cache.")


def assert_nothing_lost(provider: FakeProvider, *, after: int = 0) -> None:
    """The verdict on every call past the first `after` is `hit` or `new`."""
    __tracebackhide__ = True
    _last_call(provider)
    diagnoses = _diagnoses(provider)
    faults = [
        f"Call {number}: {fault}"
        for number, call in enumerate(provider.calls[after:], after + 1)
        # The tool runner asks for a thread once, and does without.
        if (fault := _fault(call, diagnoses.get(call))) and "thread" not in call.body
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


def _diagnoses(provider: FakeProvider) -> dict[Call, Diagnosis]:
    analyser = Analyser(Catalog(provider.rules), hindsight=True)
    found = {call: analyser.observe(call.exchange) for call in provider.calls if call.exchange}
    analyser.finish()
    return found


def _fault(call: Call, diagnosis: Diagnosis | None) -> str | None:
    """What keeps a call from being a hit or new."""
    miss = diagnosis and diagnosis.miss
    if (stamp := call.stamp) and not (miss and miss.before):
        return (
            f"The cached prefix holds the current time at {stamp.path} ({stamp.after!r}), so it "
            f"repeats only within a test. {BY_PATTERN[Pattern.TIMESTAMP]}"
        )
    if miss:
        place = f" at {miss.path}" if miss.path else ""
        change = f" ({miss.before!r} became {miss.after!r})" if miss.before or miss.after else ""
        return f"{miss.cause}{place}{change} lost {miss.lost_tokens:,} tokens. {miss.fix}"
    if diagnosis and diagnosis.verdict is Verdict.UNJUDGED:
        return f"It cannot be judged ({diagnosis.unjudged})."
    return call.error
