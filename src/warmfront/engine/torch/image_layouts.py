"""How each family of vision models writes an image into a prompt, given only its size."""

from hashlib import sha256
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from warmfront.engine.images import Image
from warmfront.engine.torch.pictures import upright_size
from warmfront.engine.torch.runtime import first_line
from warmfront.errors import InputError
from warmfront.models.folder import read_settings
from warmfront.models.model import Model


class Layout:
    """Implements `ImageReader`."""

    placeholder: str
    follows_colon = False

    def __init__(self, model: Model) -> None:
        self.config = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False)
        # Pillow's, so that the pixels do not depend on whether torchvision is installed.
        self.processor = AutoImageProcessor.from_pretrained(
            model.path, backend="pil", trust_remote_code=False
        )

    def read(self, data: str) -> Image:
        size = upright_size(data)
        return self._laid_out(
            Image(sha256(data.encode(errors="replace")).hexdigest(), data, "", 0, 0), *size
        )

    def _laid_out(self, image: Image, width: int, height: int) -> Image:
        raise NotImplementedError


class _Tiles(Layout):
    """SmolVLM and Idefics3: rows of tiles, and then the whole image as one more."""

    placeholder = "<image>"
    follows_colon = True

    def _laid_out(self, image: Image, width: int, height: int) -> Image:
        vision, edge = self.config.vision_config, "<fake_token_around_image>"
        run = (vision.image_size // vision.patch_size) ** 2 // self.config.scale_factor**2
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        if rows * columns <= 1:
            rows = columns = 0
        lines = (
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}><image>" for column in range(columns))
            for row in range(rows)
        )
        tiles = "".join(f"{line}\n" for line in lines) + "\n" * bool(rows)
        framing = f"{tiles}{edge}<global-img><image>{edge}"
        return image._replace(framing=framing, run_tokens=run, tokens=run * (rows * columns + 1))


class _Square(Layout):
    """Gemma 3: every image becomes the same number of tokens, which all see each other."""

    placeholder = "<image_soft_token>"

    def _laid_out(self, image: Image, width: int, height: int) -> Image:
        tokens = self.config.mm_tokens_per_image
        framing = f"\n\n<start_of_image>{self.placeholder}<end_of_image>\n\n"
        return image._replace(framing=framing, run_tokens=tokens, tokens=tokens, is_one_feed=True)


class _Grid(Layout):
    """Qwen: a token for each square of the image, at a position in height and in width."""

    placeholder = "<|image_pad|>"

    def _laid_out(self, image: Image, width: int, height: int) -> Image:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        processor = self.processor
        side, limits = processor.patch_size * processor.merge_size, processor.size
        pixels = smart_resize(height, width, side, limits["shortest_edge"], limits["longest_edge"])
        rows, columns = (each // side for each in pixels)
        return image._replace(
            framing=f"<|vision_start|>{self.placeholder}<|vision_end|>",
            run_tokens=rows * columns,
            tokens=rows * columns,
            grid=(rows, columns),
        )


_LAYOUTS: dict[Any, type[Layout]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _Tiles),
    "gemma3": _Square,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _Grid),
}


def image_layout(model: Model) -> Layout | None:
    """None unless the model is of a known family, and comes with its image processor."""
    kind = _LAYOUTS.get(read_settings(model.path / "config.json").get("model_type"))
    if kind is None or not processor_settings(model):
        return None
    try:
        return kind(model)
    except Exception as error:  # transformers raises nothing narrower.
        reason = first_line(error)
        raise InputError(
            f"The image processor of {model.name} cannot be loaded: {reason}"
        ) from error


def processor_settings(model: Model) -> Any:
    nested = read_settings(model.path / "processor_config.json").get("image_processor")
    return nested or read_settings(model.path / "preprocessor_config.json")
