"""Rules as data, and the tables of docs/reference/rules.md held to that data."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from warmfront.cache.facts import FACTS
from warmfront.cache.names import family_name
from warmfront.cache.rules import RuleBook, Rules

PAGE = (Path(__file__).parents[2] / "docs/reference/rules.md").read_text(encoding="utf-8")


def table(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n#")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def spelled(value):
    return str(value).lower()


def test_the_docs_give_every_rule_and_its_default():
    documented = {code(name)[0]: default for name, default, _ in table("Rules as data")}

    assert documented == {field.name: spelled(field.default) for field in fields(Rules)}


def test_the_docs_give_each_models_rules_and_leave_out_no_fact():
    book, covered = RuleBook(), set()

    for provider, models, departures in table("Providers and models"):
        for model in code(models):
            rules = vars(book.rules_for(code(provider)[0], model))
            changed = {name: value for name, value in rules.items() if value != vars(Rules())[name]}
            assert set(code(departures)) == {f"{n} = {spelled(v)}" for n, v in changed.items()}
            covered |= {
                at
                for at, fact in enumerate(FACTS)
                if fact.provider in ("self-hosted" if rules["evicts"] else "*", *code(provider))
                and re.fullmatch(fact.models, family_name(model))
            }

    assert covered == set(range(len(FACTS)))


@pytest.mark.parametrize(
    "model",
    [
        "claude-haiku-4-5-20251001",
        "claude-haiku-4-5@20251001",
        "anthropic/claude-haiku-4.5",
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "arn:aws:bedrock:us-east-1:1:inference-profile%2Feu.anthropic.claude-haiku-4-5-v1:0",
        "Claude-Haiku-4-5[1m]",
    ],
)
def test_a_model_keeps_its_rules_under_any_spelling(model):
    assert RuleBook().rules_for("openai", model) == Rules(min_tokens=4096, strips_thinking=True)


def test_a_later_override_wins_and_leaves_other_rules_alone():
    book = RuleBook({"claude-*": {"min_tokens": 1, "lookback": 5}, "*-opus-5": {"lookback": 9}})

    assert book.rules_for("anthropic", "claude-opus-5") == Rules(min_tokens=1, lookback=9)
    assert book.rules_for("anthropic", "other") == Rules()
