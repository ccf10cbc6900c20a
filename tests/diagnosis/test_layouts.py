"""Fixed text that comes last, on generated applications that the naive caches bill."""

import random
import tracemalloc

import pytest

from tests.diagnosis.apps import APPS, App, judged, prose
from tests.diagnosis.traffic import MARKER, Chat, Log, request, text, user
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.fixes import EXPLICIT_MODE
from warmfront.diagnosis.limits import Limits
from warmfront.diagnosis.results import Cause
from warmfront.logs.formats.native import exchange_from_record
from warmfront.report.recommendation import recommend
from warmfront.report.summary import summarize

SEEDS = range(12)
"""Two for each provider's wire format."""


def blamed(diagnoses):
    return [d for d in diagnoses if d.miss and d.miss.cause is Cause.FIXED_TEXT_LAST]


def input_usd(diagnoses):
    return sum(each.cost.input_usd for each in diagnoses)


@pytest.mark.parametrize("name", APPS)
def test_the_fault_is_found_and_the_right_order_costs_what_was_promised(name):
    missed, missed_live, wrong = [], [], []
    for seed in SEEDS:
        app = App(name, seed)
        records = app.records(app.wrong)
        diagnoses, layouts = judged(records)
        if not blamed(judged(records, hindsight=False)[0]):
            missed_live.append(seed)
        if not blamed(diagnoses):
            missed.append(seed)
            continue
        change, _, promised_usd = recommend(summarize(diagnoses, Catalog(), layouts))
        fields = {"explicit": True} if EXPLICIT_MODE in change else {}
        paid_usd = input_usd(judged(app.records(app.right, **fields))[0])
        if promised_usd != pytest.approx(paid_usd, rel=0.05):
            wrong.append((seed, app.wire, app.shape, round(promised_usd / paid_usd, 3)))

    assert (missed, missed_live, wrong) == ([], [], [])


@pytest.mark.parametrize(
    "layout", ["right", "right_in_system", "right_in_one_string", "no_fixed_text"]
)
@pytest.mark.parametrize("name", APPS)
def test_no_healthy_layout_is_blamed(name, layout):
    for seed in SEEDS:
        app = App(name, seed)
        records = app.records(getattr(app, layout))

        for hindsight in (True, False):
            assert blamed(judged(records, hindsight=hindsight)[0]) == [], seed


@pytest.mark.parametrize("corpus", [4, 6, 10, 30])
def test_documents_that_recur_by_chance_are_not_fixed_text(corpus):
    for seed in SEEDS[:4]:
        rng, log = random.Random(seed), Log()
        for number in range(30):
            picks = [text(prose(1200, each)) for each in rng.sample(range(corpus), 2)]
            log.send(request(prose(1500, "rules"), user(*picks, f"Question {number}?")))

        assert blamed(judged(log.records)[0]) == [], seed


def test_growing_conversations_and_unrelated_prompts_are_not_blamed():
    log, chats = Log(), [Chat(f"chat {number}") for number in range(4)]
    for turn in range(10):
        log.send(request(prose(2000, turn), user("Why?")))
        for chat in chats:
            log.send(chat.talk())

    assert blamed(judged(log.records)[0]) == blamed(log.diagnoses) == []


def test_a_faulty_application_is_found_among_unrelated_prompts():
    log = Log()
    for number in range(200):
        is_app = number >= 80 and number % 3 == 0
        log.send(
            request(prose(100, number) + prose(1200, "app" if is_app else -number), user("?")), 1
        )

    # Of its 40 requests, about eight pass before the sample has held two.
    assert 25 <= len(blamed(judged(log.records)[0])) < 40


def test_the_map_names_both_parts_and_holds_no_text():
    log, fixed = Log(), prose(3000, "fixed")
    for number in range(5):
        found = f"{prose(400, number):.1400}\n"
        log.send(request([text(found + fixed, MARKER)], user(f"Question {number}?")))

    diagnoses, [layout] = judged(log.records)

    assert blamed(diagnoses) == diagnoses[1:]
    changing, behind, question = layout.parts
    assert (changing.path, changing.offset, changing.changes) == ("system.0.text", 0, 1)
    assert (behind.path, behind.changes, behind.marked) == ("system.0.text", 0, True)
    assert behind.offset == pytest.approx(1400, abs=10)
    assert behind.tokens == pytest.approx(3000, rel=0.02)
    assert layout.best == [behind, changing, question]
    assert fixed[:20] not in repr((layout, diagnoses))


def test_requests_too_far_apart_to_share_an_entry_lose_nothing_by_their_order():
    log = Log()
    for number in range(6):
        log.send(request(prose(400, number) + prose(3000, "fixed"), user("Why?")), after_s=900)

    assert blamed(judged(log.records)[0]) == []


def test_memory_stays_bounded_on_unrelated_prompts():
    analyser, sizes = Analyser(limits=Limits(kinds_bytes=200_000)), []
    tracemalloc.start()
    for number in range(400):
        analyser.observe(exchange_from_record({"request": request(prose(600, number), user("?"))}))
        if number in (199, 399):
            layout = tracemalloc.Filter(True, "*/diagnosis/layout/*")
            sizes.append(
                sum(t.size for t in tracemalloc.take_snapshot().filter_traces([layout]).traces)
            )
    tracemalloc.stop()

    assert sizes[1] < 1.3 * sizes[0] + 50_000


def test_a_program_that_was_mended_during_the_log_is_drawn_as_it_was():
    log, fixed = Log(), prose(3000, "fixed")
    for number in range(12):
        found = f"{prose(400, number):.1400}\n" if number < 8 else ""
        log.send(request([text(found + fixed, MARKER)], user(f"Question {number}?")))

    _, [layout] = judged(log.records)

    assert [bool(part.changes) for part in layout.parts] == [True, False, True]
    assert [bool(part.changes) for part in layout.best] == [False, True, True]
    assert "about 0 tokens" not in layout.fix


def test_a_new_order_is_not_promised_to_cure_bursts():
    log, fixed = Log(), prose(3000, "fixed")
    for number in range(12):
        system = [text(f"Batch {number // 4}. {fixed}", MARKER)]
        log.send(request(system, user(f"Question {number}?")), 0.01 if number % 4 else 3600)

    diagnoses, [layout] = judged(log.records)

    assert [each.miss.cause for each in diagnoses[1:4]] == [Cause.CONCURRENT_WRITE] * 3
    assert layout.fix == ""
    # At best, each request saves the write premium.
    assert layout.best_input_usd == pytest.approx(layout.input_usd / 1.25, rel=0.01)
