"""A second question on four cached images, against a hit on as many tokens of text.

python -m benchmarks.serve.images [--rounds N] [SERVE OPTION...]

Needs the `torch` extra. The model is SmolVLM-256M, and the images are drawn screenshots.
"""

import argparse
import base64
import io
from random import Random

from PIL import Image, ImageDraw

from benchmarks.serve.client import serving
from benchmarks.serve.figures import figure, in_turn, target
from benchmarks.serve.prompts import MARKER

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def screenshot(seed: int, height: int) -> dict:
    picture, rng = Image.new("RGB", (1280, height), "white"), Random(seed)
    for top in range(0, height, 14):
        ImageDraw.Draw(picture).text((8, top), rng.randbytes(100).hex(), fill="black")
    picture.save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--height", type=int, default=720, help="of each image, in pixels")
    arguments, flags = parser.parse_known_args()
    rng = Random(1)
    with serving("--engine", "torch", *flags, model=MODEL) as server:

        def ask(blocks: list[dict]):
            question = {"type": "text", "text": f"{rng.randrange(10**6):06}: what is shown here?"}
            content = [*blocks[:-1], blocks[-1] | MARKER, question]
            return server.send({"messages": [{"role": "user", "content": content}]}, 1)

        images = [screenshot(seed, arguments.height) for seed in range(4)]
        tokens = ask(images).written
        text = [{"type": "text", "text": " word" * (tokens - 3)}]
        print(f"{tokens:,} tokens of images, and {ask(text).written:,} of text")
        asking = {"images": lambda: ask(images), "text": lambda: ask(text)}
        replies = in_turn(asking, arguments.rounds, server.settle)
    if not all(reply.read for each in replies.values() for reply in each):
        raise RuntimeError("a question missed the cache")
    on_images, on_text = (
        figure(f"a hit on {name}", [reply.timing.first_s for reply in each], "ms")
        for name, each in replies.items()
    )
    target("a hit on images / a hit on text", on_images / on_text, at_most=1.3)


if __name__ == "__main__":
    main()
