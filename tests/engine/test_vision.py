"""Vision models on the torch engine, through the server, against plain transformers."""

import base64
import io
import json
import random
import struct
import zlib
from functools import partial

import numpy as np
import pytest

from support.server_harness import server
from support.tiny_models import CHATML, tiny_tokenizer
from tests.chat.support import with_tags
from tests.engine.architectures import with_tokenizer
from tests.server.prompts import FIVE_MINUTES, greedy, split, text, user, words
from warmfront.engine.base import Hardware

pytestmark = pytest.mark.torch
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = {"engine": "torch", "hardware": Hardware(precision="f32"), "min_tokens": 16}
SETTINGS |= {"cache_memory_bytes": 1 << 27, "working_memory_bytes": 1 << 27, "context_tokens": 2000}
TAGS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TAGS += ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
# Without the merge of two line breaks, which this tokenizer makes only at the end of a text.
TOKENIZER = with_tags(tiny_tokenizer(), TAGS, special=True).replace(r'"\u010a \u010a", ', "")
START, PAD, END, GEMMA_START, GEMMA_PAD, GEMMA_END = range(271, 277)


def noise(width, height, seed=0):
    from PIL import Image

    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def write_vision_model(folder, name):
    import transformers

    from warmfront.engine.torch.samples import sample_settings, write_random

    tower = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
    if name == "gemma3":
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
        fields = {"text_config": sample_settings("gemma3_text"), "mm_tokens_per_image": 49}
        fields |= {"image_token_index": GEMMA_PAD}
        processor = {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 56, "width": 56},
        }
    else:
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        language = sample_settings("qwen3_5_text")
        if name == "qwen3_vl":
            tower["deepstack_visual_indexes"] = [0, 1]
            language = sample_settings(
                "llama", head_dim=32, rope_parameters=rope, num_hidden_layers=3
            )
        fields = {"text_config": language, "image_token_id": PAD, "video_token_id": 287}
        processor = {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "merge_size": 2,
        }
        processor["size"] = {"shortest_edge": 256, "longest_edge": 16_000}
    config = transformers.AutoConfig.for_model(name, vision_config=tower, **fields)
    write_random(transformers.AutoModelForImageTextToText.from_config(config), folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return with_tokenizer(folder, CHATML, TOKENIZER)


def plain_logprobs(folder, name, prompt, pictures, steps):
    """transformers' own greedy steps. `prompt` has a `{}` for each picture."""
    import torch
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    inputs = AutoImageProcessor.from_pretrained(folder, backend="pil")(
        pictures, return_tensors="pt"
    )
    if name == "gemma3":
        spelt = [f"\n\n<start_of_image>{'<image_soft_token>' * 49}<end_of_image>\n\n"] * len(
            pictures
        )
    else:
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        spelt = [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    ids, logprobs = tokenizer(prompt.format(*spelt))["input_ids"], []
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    inputs.pop("num_crops", None)
    for _ in range(steps):
        kinds = torch.tensor([[each in (PAD, GEMMA_PAD) for each in ids]]).int()
        kinds = {"token_type_ids" if name == "gemma3" else "mm_token_type_ids": kinds}
        with torch.no_grad():
            row = model(torch.tensor([ids]), **inputs, **kinds, use_cache=False).logits[0, -1, :277]
        logprobs.append(row.log_softmax(0).topk(5).values.tolist())
        row[2] = -torch.inf
        ids.append(int(row.argmax()))
    return len(ids) - steps, logprobs


def asked(served, key, *content, **fields):
    content = [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]
    fields = {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 5} | fields
    reply = served.openai(key).chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": content}],
        extra_body={"ignore_eos": True},
        **fields,
    )
    rows = reply.choices[0].logprobs.content
    return reply.usage, [[top.logprob for top in row.top_logprobs] for row in rows]


@pytest.fixture
def decoded(monkeypatch):
    from warmfront.engine.torch import pictures

    calls, decode = [], pictures.decode
    monkeypatch.setattr(pictures, "decode", lambda data: calls.append(data) or decode(data))
    return calls


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_positions_and_masks_are_transformers_own_cold_cached_and_from_disk(
    tmp_path, name, decoded
):
    folder, pictures = write_vision_model(tmp_path / "m", name), [noise(160, 90), noise(40, 100, 1)]
    # The first image lies across the end of the first pass.
    lead, (first, second) = "x" * 480, (part(encoded(each)) for each in pictures)
    prompt = f"<|im_start|>user\n{lead}{{}}and{{}}Why?<|im_end|>\n<|im_start|>assistant\n"
    tokens, expected = plain_logprobs(folder, name, prompt, pictures, 4)
    answers = []
    for rounds in (2, 1):
        with server(tmp_path / "state", folder, cache_disk_bytes=10**8, **SETTINGS) as served:
            answers += [
                asked(served, "k", lead, first, "and", second, "Why?") for _ in range(rounds)
            ]

    (usage, cold), *later = answers
    assert usage.prompt_tokens == tokens
    assert np.allclose(cold, expected, atol=1e-3)
    assert [logprobs for _, logprobs in later] == [cold, cold]
    assert len(decoded) == 2


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = write_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl")
    with server(tmp_path_factory.mktemp("state"), folder, **SETTINGS) as served:
        yield served


@pytest.mark.parametrize("seed", range(4))
def test_two_images_of_one_size_never_share_state(seeing, key, seed):
    rng, pictures = random.Random(seed), [noise(64, 64) for _ in range(3)]
    for at, picture in enumerate(pictures):
        picture.putpixel((63, 63), (100 * at, 0, 0))
    parts = [part(encoded(picture)) for picture in pictures]
    for turn in range(8):
        content = ["x" * rng.choice([30, 127]), *rng.choices(parts, k=rng.randint(1, 3)), "So?"]

        (_, warm), (usage, cold) = (asked(seeing, each, *content) for each in (key, f"{key}{turn}"))

        assert (warm, usage.prompt_tokens_details.cached_tokens) == (cold, 0)


def test_every_route_takes_images_in_messages_and_in_results(seeing, key, decoded):
    data, client = encoded(noise(64, 64)), seeing.anthropic(key)
    url = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    marked = [user(block(data) | {"cache_control": FIVE_MINUTES}, question) for question in "AB"]
    first, second = (greedy(client, model="any", max_tokens=2, messages=[each]) for each in marked)
    assert (split(second), len(decoded)) == (split(first)[::-1], 1)
    assert split(second)[0] > 64

    def counts(*content):
        call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {
            "type": "tool_result",
            "tool_use_id": "c",
            "content": [text("Seen:"), *content[:1]],
        }
        called = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        turns = [
            {"role": "assistant", "tool_calls": [called]},
            {"role": "tool", "tool_call_id": "c", "content": [text("Seen:"), *content[1:2]]},
        ]
        items = [
            {"type": "function_call", "call_id": "c", "name": "look"},
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": [text("Seen:"), *content[2:]],
            },
        ]
        go, openai = {"role": "user", "content": "Look."}, seeing.openai(key)
        return [
            client.messages.create(
                model="any",
                max_tokens=1,
                messages=[go, {"role": "assistant", "content": [call]}, user(result)],
            ).usage.input_tokens,
            openai.chat.completions.create(
                model="any", max_tokens=1, messages=[go, *turns]
            ).usage.prompt_tokens,
            openai.responses.create(
                model="any", max_output_tokens=1, input=[go, *items]
            ).usage.input_tokens,
        ]

    assert counts(block(data), part(data), url) == [count + 64 + 2 for count in counts()]


def test_a_photo_is_turned_upright_whatever_its_format(seeing, key):
    from PIL import Image

    upright, exif = noise(96, 48), Image.Exif()
    exif[0x0112] = 6
    lying = upright.transpose(Image.Transpose.ROTATE_90)
    files = [
        encoded(upright),
        encoded(lying, exif=exif),
        encoded(lying, "WEBP", lossless=True, exif=exif),
    ]

    first, *others = (asked(seeing, key, part(each), "What?")[1] for each in files)

    assert others == [first, first]
    for picture, kind in ((lying, "JPEG"), (lying, "GIF"), (lying.convert("LA"), "PNG")):
        assert asked(seeing, key, part(encoded(picture, kind)), "What?")[1]


def bomb(side):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return base64.b64encode(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(9000)))
    ).decode()


def test_a_bad_image_gets_a_400_and_only_a_sound_header_is_decoded(seeing, key, decoded):
    good = encoded(noise(64, 64))
    link = {"type": "image", "source": {"type": "url", "url": f"{seeing.url}/health"}}
    faults = [
        ([block(bomb(8000))], "Image 1 cannot be read: it has more than 50,000,000 pixels"),
        ([block(bomb(10**5))], "more than 50,000,000 pixels"),
        ([block(good), block("not base64 é")], "Image 2 cannot be read: it is not a PNG"),
        ([block(encoded(noise(8, 8), "TIFF"))], "not a PNG"),
        ([block(encoded(noise(900, 2)))], "200 times"),
        ([block("A" * 29_000_000)], "larger than 20 MB"),
        ([block(encoded(noise(8, 8)))] * 257, "at most 256 images"),
        ([link], "fetches no URL"),
        ([block(good[:4000])], "pixels cannot be decoded"),
    ]
    post = partial(seeing.http(key).post, "/v1/messages")
    for content, message in faults:
        response = post(json={"model": "any", "max_tokens": 1, "messages": [user(*content)]})
        assert (response.status_code, message in response.text) == (400, True), message

    assert decoded == [good[:4000]]
    earlier = [user(link), {"role": "assistant", "content": "Hm."}, user("So?")]
    assert post(json={"model": "any", "max_tokens": 1, "messages": earlier}).status_code == 200


def drawn(colour, shape):
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (400, 100), "white")
    getattr(ImageDraw.Draw(picture), shape)((160, 10, 240, 90), fill=colour)
    return picture


@pytest.mark.timeout(900)
def test_smolvlm_says_what_transformers_says_cold_cached_and_from_disk(tmp_path, decoded):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    plain = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    question, pictures = (
        "What colour is the shape?",
        {"red": drawn("red", "ellipse"), "blue": drawn("blue", "rectangle")},
    )
    prompt = processor.apply_chat_template(
        [user({"type": "image"}, question)], add_generation_prompt=True
    )
    expected = []
    for picture in pictures.values():
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        ids = plain.generate(**inputs, max_new_tokens=12, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        expected.append(processor.decode(ids, skip_special_tokens=True).removeprefix(" "))
    turns = [
        user(block(encoded(x)) | {"cache_control": FIVE_MINUTES}, question)
        for x in pictures.values()
    ]
    rounds = []
    for count in (2, 1):
        with server(tmp_path, SMOLVLM, cache_disk_bytes=10**9, **SETTINGS) as served:
            ask = partial(greedy, served.anthropic(), model="any", max_tokens=12)
            rounds += [[ask(messages=[turn]) for turn in turns] for _ in range(count)]

    assert [[words(reply) for reply in replies] for replies in rounds] == [expected] * 3
    assert all(colour in said.lower() for colour, said in zip(pictures, expected, strict=True))
    assert [split(replies[1])[0] > 320 for replies in rounds] == [False, True, True]
    assert len(decoded) == 2
