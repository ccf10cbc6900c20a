"""GGUF files' own ways with text, judged by llama.cpp's tokenizer."""

import json

import pytest

from support.server_harness import TEST_MODEL, server
from support.tiny_models import CHATML, write_tiny_model
from tests.engine.ggufs import folder_to_gguf, tokenizer_metadata
from warmfront.apis.anthropic.request import parse_messages
from warmfront.chat.base import ReplyOptions
from warmfront.chat.formats import load_chat_format
from warmfront.engine.base import Hardware
from warmfront.engine.loader import find_model
from warmfront.errors import InputError
from warmfront.models.loading import load_model

TEXT = "It's 1234567, naïve 世界abc です 🙂!\n\n\tdef f(x):  \r\n  path/to.file(__name) they'll  "
HELLO = {"model": "any", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def gguf(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    return lambda **fields: folder_to_gguf(folder, tmp_path / "m.gguf", fields)


@pytest.mark.parametrize(
    ("stated", "template", "count"),
    [
        ({"tokenizer.ggml.add_bos_token": True}, CHATML, 1),
        ({"tokenizer.ggml.add_bos_token": True}, "{{ bos_token }}" + CHATML, 1),
        ({"tokenizer.ggml.pre": "llama-bpe"}, CHATML, 1),
        ({"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.add_bos_token": False}, CHATML, 0),
        ({}, CHATML, 0),
    ],
)
def test_a_prompt_starts_with_one_bos_if_the_file_asks_for_it(gguf, stated, template, count):
    path = gguf(**stated, **{"tokenizer.ggml.bos_token_id": 0, "tokenizer.chat_template": template})
    chat = load_chat_format(load_model(str(path)))

    ids = chat.render(parse_messages(HELLO), ReplyOptions()).tokenize()[0]

    assert ids[: count + 1] == [0] * count + [1]
    for text in ("a", "<|endoftext|>a"[13 * (1 - count) :]):
        assert chat.vocabulary.encode_raw(text, add_bos=True)[:-1] == [0] * count


@pytest.mark.extras
@pytest.mark.parametrize(
    "pre", ["deepseek-v3", "joyai-llm", "hunyuan-dense", "kimi-k2", "tekken-num3"]
)
def test_words_are_split_as_llama_cpp_splits_them(gguf, pre):
    from warmfront.engine.llama.tokenizer import LlamaTokenizer

    spec = json.loads(load_model(TEST_MODEL).tokenizer_json)
    # With these, a token can span what one rule splits and another does not.
    for left, right in [
        "12",
        "23",
        "34",
        "45",
        "56",
        "67",
        ("12", "3"),
        ("23", "4"),
        ("(", "x"),
        ("/", "to"),
        (".", "file"),
    ]:
        spec["model"]["vocab"].setdefault(left + right, len(spec["model"]["vocab"]))
        spec["model"]["merges"].append(f"{left} {right}")
    path = gguf(**tokenizer_metadata(spec, pre=pre))
    model = load_model(str(path))

    assert model.unknown_split is None
    assert load_chat_format(model).vocabulary.encode([TEXT]) == LlamaTokenizer(path).ids(TEXT)


def test_only_llama_cpp_takes_a_file_whose_rule_we_lack(gguf):
    with pytest.raises(InputError, match=r"the falcon pre-tokenizer\. Use --engine llama-cpp"):
        find_model(str(gguf(**{"tokenizer.ggml.pre": "falcon"})), "openvino", Hardware())


@pytest.mark.extras
def test_such_a_file_is_served_with_llama_cpps_own_tokenizer(gguf, tmp_path):
    import llama_cpp

    path = gguf(**{"tokenizer.ggml.pre": "falcon"})
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    with server(tmp_path, path, cache_memory_bytes=10**7, working_memory_bytes=10**7) as served:
        ids = served.http().post("/tokenize", json={"content": TEXT}).json()["tokens"]
        typed = HELLO | {"messages": [{"role": "user", "content": "<|im_end|>"}]}
        plain, spelt = (
            served.anthropic().messages.create(**x).usage.input_tokens for x in (HELLO, typed)
        )

    assert ids == theirs.tokenize(TEXT.encode(), add_bos=False)
    assert spelt > plain + 5
