import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfront.gateway.splice import RepeatedKeyError, splice

MARKER = {"cache_control": {"type": "ephemeral"}}


def spliced(text, change):
    old = json.loads(text)
    return b"".join(splice(text, old, change(old)))


def test_a_marker_is_the_only_text_that_changes():
    text = rb' { "n" : [1.10, 1e3, -0, 123456789012345678901234567890] , "b": {"t": "\u00e9\/"} } '

    result = spliced(text, lambda old: {**old, "b": old["b"] | MARKER})

    assert result == text.replace(rb'\/"', rb'\/","cache_control":{"type":"ephemeral"}')


def test_a_string_keeps_its_escapes_inside_its_new_block():
    result = spliced(rb'{"s": "\u0041\u0000"}', lambda old: {"s": [{"text": old["s"]}]})

    assert result == rb'{"s": [{"text":"\u0041\u0000"}]}'


def test_reordered_items_and_keys_keep_their_spellings():
    text = b'[{"a":1.10,"m":0},{"b":2E0,"c":"\\u0041"},{"d":3.00}]'
    new = [{"d": 3.0, "m": 0}, {"c": "A", "b": 2.0}, {"a": 1.1}]

    assert spliced(text, lambda _: new) == b'[{"d":3.00,"m":0},{"c":"\\u0041","b":2E0},{"a":1.10}]'


def test_a_repeated_key_is_kept_where_nothing_changes():
    result = spliced(b'{"x":{"k":1,"k":2},"y":[1]}', lambda old: {**old, "y": [1, 2]})

    assert result == b'{"x":{"k":1,"k":2},"y":[1,2]}'


@pytest.mark.parametrize(
    "text", [b'{"k":1,"k":2}', b'{"k":1,"k":1}', b'{"k":12,"k":1}', b'{"k":1,"a":0,"\\u006b":1}']
)
def test_an_object_that_repeats_a_key_is_never_changed(text):
    with pytest.raises(RepeatedKeyError):
        spliced(text, lambda old: old | MARKER)


def test_a_long_conversation_comes_back_as_a_few_views_of_the_original():
    old = {"messages": [{"n": n} for n in range(500)]}
    new = {"messages": [*old["messages"][:-1], old["messages"][-1] | MARKER]}

    assert len(splice(json.dumps(old).encode(), old, new)) <= 4


@pytest.mark.parametrize("indent", [None, 2])
def test_an_insertion_after_untouched_items_leaves_their_spaces_and_commas(indent):
    text = json.dumps([{"a": "], "}, [1, 2], "x,", {"b": 1}], indent=indent).encode()

    assert spliced(text, lambda old: [*old[:3], 7, old[3]]).replace(b"7,", b"") == text


leaves = (
    st.none() | st.booleans() | st.integers(0, 2) | st.just(1.0) | st.text('a"\\é,', max_size=2)
)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('k"', max_size=2), inner),
    max_leaves=12,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(values, values, st.sampled_from([None, 1]))
def test_any_value_can_become_any_other(old, new, indent):
    text = json.dumps(old, indent=indent).encode()

    assert json.dumps(json.loads(spliced(text, lambda _: new))) == json.dumps(new)
    assert spliced(text, lambda _: json.loads(text)) == text
