from datetime import UTC, datetime

import pytest
from genai_prices.data import providers

from warmfront.apis.reader import read_response
from warmfront.cache.bill import Terms
from warmfront.cache.prices import PriceBook, Rates
from warmfront.cache.usage import Usage
from warmfront.errors import InputError
from warmfront.logs.models_file import load_models

BOOK = PriceBook()
ARN = "arn:aws:bedrock:us-east-1:123456789012"


def per_million(provider, model, *arguments, **options):
    rates = BOOK.rates(provider, model, *arguments, **options)
    return rates and tuple(round(usd * 1e6, 6) for usd in rates[:5])


def day(*date):
    return datetime(*date, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("provider", "model", "expected"),
    [
        ("anthropic", "claude-sonnet-4-6", (3, 0.3, 3.75, 6, 15)),
        ("anthropic", "claude-opus-5-5", (4, 0.2, 5, 8, 20)),
        ("anthropic", "claude-fable-5-2", (8, 0.2, 10, 16, 40)),
        ("anthropic", "claude-mythos-5", (10, 1, 12.5, 20, 50)),
        ("anthropic", "claude-opus-4-20250514", (15, 1.5, 18.75, 30, 75)),
        ("anthropic", "claude-opus-5-5@20260901", (4, 0.2, 5, 8, 20)),
        ("anthropic", "claude-opus-5[1m]", (5, 0.5, 6.25, 10, 25)),
        ("openai", "anthropic/claude-sonnet-4.6", (3, 0.3, 3.75, 6, 15)),
        ("bedrock", "global.anthropic.claude-opus-5", (5, 0.5, 6.25, 10, 25)),
        (
            "bedrock",
            f"{ARN}:inference-profile/us.anthropic.claude-opus-5",
            (5.5, 0.55, 6.875, 11, 27.5),
        ),
        ("bedrock", "anthropic.claude-3-5-haiku-20241022-v1%3A0", (0.8, 0.08, 1, 1.6, 4)),
        ("bedrock", "us.amazon.nova-pro-v1:0", (0.8, 0.2, 0.8, 0.8, 3.2)),
        ("openai", "gpt-4o-2024-08-06", (2.5, 1.25, 2.5, 2.5, 10)),
        ("openai", "gpt-6.1-terra", (1, 0.05, 1.25, 2.5, 5)),
        ("openai", "gpt-6.2-sol", (2, 0.1, 2.5, 4, 10)),
        ("gemini", "models/gemini-2.5-flash", (0.3, 0.03, 0.3, 0.3, 2.5)),
    ],
)
def test_list_prices(provider, model, expected):
    assert per_million(provider, model) == expected


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("anthropic", "claude-opus-4-10"),
        ("anthropic", "claude-sonnet-9"),
        ("anthropic", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("openai", "mistral-7b-instruct"),
        ("gemini", "gemma-3"),
        ("bedrock", "amazon.nova-pro-v7:0"),
        ("bedrock", f"{ARN}:application-inference-profile/k2v9x"),
    ],
)
def test_an_unknown_model_is_neither_free_nor_priced_as_a_neighbour(provider, model):
    assert BOOK.rates(provider, model) is None


def test_every_listed_model_has_its_sellers_input_price():
    wrong, when = [], datetime(2026, 12, 31, 0, 15, tzinfo=UTC)
    for seller in providers:
        own = {"aws": "bedrock", "google": "gemini", "anthropic": "anthropic"}.get(seller.id)
        for model in seller.models:
            price = vars(model.get_prices(when)).get("input_mtok")
            if price and seller.find_model(model.id) is model:
                rates = BOOK.rates(own or "openai", model.id, when.timestamp(), platform=seller.id)
                usd = float(getattr(price, "base", price)) / 1e6
                wrong += [] if rates and rates.input == pytest.approx(usd) else [model.id]

    assert wrong == []


def test_a_size_tier_starts_above_its_threshold():
    assert per_million("anthropic", "claude-haiku-5-5", None, 100_000)[0] == 0.1
    assert per_million("anthropic", "claude-haiku-5-5", None, 100_001) == (0.5, 0.05, 0.625, 1, 2.5)


def test_a_price_holds_from_its_date():
    assert per_million("anthropic", "claude-sonnet-4-6", day(2026, 3, 13) - 1, 300_000)[0] == 6
    assert per_million("anthropic", "claude-sonnet-4-6", day(2026, 3, 13), 300_000)[0] == 3


@pytest.mark.parametrize(
    ("model", "response", "input_usd"),
    [
        ("claude-opus-5", {"usage": {"service_tier": "standard", "inference_geo": "global"}}, 5),
        ("claude-opus-5", {"usage": {"service_tier": "batch"}}, 2.5),
        ("claude-opus-5", {"usage": {"speed": "fast", "inference_geo": "us"}}, 11),
        ("gpt-6-sol", {"service_tier": "flex", "usage": {"input_tokens": 1}}, 1),
    ],
)
def test_the_terms_in_a_response_change_its_price(model, response, input_usd):
    bill = read_response({**response, "usage": {"input_tokens": 1, **response["usage"]}}).bill

    assert per_million("openai", model, terms=bill.terms)[0] == input_usd


def test_a_response_that_names_no_terms_has_the_standard_ones():
    assert read_response({"usage": {"input_tokens": 1}}).bill.terms == Terms()
    assert read_response({"usage": 3}).bill is None


def test_gemini_storage():
    assert BOOK.rates("gemini", "gemini-2.5-pro").storage_hour == pytest.approx(4.5e-6)
    assert BOOK.rates("anthropic", "claude-opus-5").storage_hour is None


def test_three_calls_save_half_and_writes_break_even():
    rates = BOOK.rates("anthropic", "claude-sonnet-4-6")
    calls = [Usage(21, 0, 2895, 0, 220), Usage(17, 2895, 0, 0, 300), Usage(20, 2895, 0, 0, 300)]

    share = sum(map(rates.input_usd, calls)) / sum(map(rates.no_cache_input_usd, calls))

    assert round(1 - share, 2) == 0.51
    assert (round(rates.break_even(), 2), round(rates.break_even(long=True), 2)) == (0.28, 1.11)


def test_a_users_exact_name_beats_a_pattern_and_the_list():
    cheap, dear = Rates(1, 1, 1, 1, 1), Rates(2, 2, 2, 2, 2)
    book = PriceBook({"claude-*": cheap, "Claude-Opus-5": dear})

    assert book.rates("anthropic", "claude-opus-5") == dear
    assert book.rates("anthropic", "claude-sonnet-5") == cheap


def test_the_models_file_gives_prices_and_rules(tmp_path):
    path = tmp_path / "models.toml"
    prices = '[prices."my-1.5"]\r\ninput = 2\r\nread = 0.5\r\nwrite = 4\r\noutput = 8\r\n'
    path.write_bytes(f'\ufeff{prices}[rules."my-*"]\r\nmin_tokens = 64\r\n'.encode())

    models = load_models(path)

    assert models.rates("anthropic", "my-1.5") == Rates(2e-6, 5e-7, 4e-6, 4e-6, 8e-6)
    assert models.rules("anthropic", "my-1.5").min_tokens == 64


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[prices.m]\ninput = 1\noutput = 2", "m: add read, write"),
        ("[prices.m]\ninputs = 1", "no price is called 'inputs'"),
        ("[prices.m]\ninput = nan", "dollars per million"),
        ('[prices.m]\ninput = "3"', "dollars per million"),
        ("[prices.gpt-4.1]\ninput = 1", "in quotes"),
        ("[price.m]\ninput = 1", "'price' is neither"),
        ("[rules.m]\nminimum = 1", "no rule is called 'minimum'"),
        ("prices = 3", "a table of its own"),
        ("[prices", "not valid TOML"),
    ],
)
def test_a_wrong_models_file_is_refused_with_the_cause(tmp_path, text, cause):
    path = tmp_path / "models.toml"
    path.write_text(text)

    with pytest.raises(InputError, match=f"models.toml: .*{cause}"):
        load_models(path)
