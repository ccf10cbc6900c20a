import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfront.engine.base import OutOfPagesError
from warmfront.engine.pages import PagePool

STEPS = st.tuples(
    st.sampled_from(["open", "fork", "snapshot", "extend", "close"]),
    st.integers(0, 50),
    st.integers(0, 9),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, min_size=20, max_size=60))
def test_every_state_keeps_its_own_tokens_and_no_page_is_lost(steps):
    memory = [[None] * 4 for _ in range(8)]
    pool = PagePool(8, 4, lambda source, target: memory.__setitem__(target, [*memory[source]]))
    tokens = {}
    for step, (action, pick, count) in enumerate(steps):
        state = [*tokens][pick % len(tokens)] if tokens else None
        try:
            if state is None or action == "open":
                tokens[pool.open()] = []
            elif action == "fork":
                tokens[pool.open(state)] = [*tokens[state]]
            elif action == "snapshot":
                tokens[pool.snapshot(state, min(count, state.length))] = tokens[state][:count]
            elif action == "close":
                pool.close(state)
                del tokens[state]
            elif state.writable:
                pool.extend([(state, count)])
                for at in range(state.length - count, state.length):
                    memory[state.pages[at // 4]][at % 4] = step
                    tokens[state].append(step)
        except OutOfPagesError:
            assert pool.free_pages < 3

        assert pool.free_pages + len({page for each in tokens for page in each.pages}) == 8
        for each, expected in tokens.items():
            assert len(each.pages) == -(-len(expected) // 4)
            assert [token for page in each.pages for token in memory[page]][
                : each.length
            ] == expected


def test_used_pages_are_reused_before_fresh_ones():
    pool = PagePool(100, 4)
    first, second = pool.open(), pool.open()
    pool.extend([(first, 12)])
    pool.close(first)

    pool.extend([(second, 16)])

    assert (second.pages, pool.high_water) == ([0, 1, 2, 3], 4)


def test_misuse_is_an_error_and_not_corruption():
    pool = PagePool(4, 4)
    state = pool.open()
    pool.extend([(state, 5)])
    snapshot = pool.snapshot(state, 5)
    pool.close(state)

    with pytest.raises(ValueError, match="closed"):
        pool.close(state)
    with pytest.raises(ValueError, match="writable"):
        pool.extend([(snapshot, 1)])
    with pytest.raises(ValueError, match="cannot keep 6"):
        pool.snapshot(snapshot, 6)
    assert pool.free_pages == 2
