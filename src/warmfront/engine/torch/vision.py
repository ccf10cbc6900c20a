"""Puts images into a pass: their features in place of embeddings, their positions and masks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from warmfront.engine.base import BadFeedError, Feed, State
from warmfront.engine.images import Image, PlacedImage
from warmfront.engine.torch import pictures
from warmfront.engine.torch.image_layouts import Layout
from warmfront.engine.torch.network import Network
from warmfront.engine.torch.plan import Append, Ints, Plan
from warmfront.engine.torch.runtime import Tensor, to_device
from warmfront.errors import InputError


class Patch(NamedTuple):
    """The part of one image that a pass computes."""

    append: int
    positions: Ints
    features: Tensor
    """Of (levels, tokens, width). The first level replaces embeddings, and the rest are Qwen's."""


class Vision:
    def __init__(self, network: Network, layout: Layout, device: Any) -> None:
        self._network, self._processor, self._device = network, layout.processor, device
        self._unfinished: dict[State, tuple[str, Tensor]] = {}
        """The features of an image that a state's last pass ended in."""

    def patches(self, feeds: Sequence[Feed]) -> list[Patch]:
        """Encode the images that the feeds reach into. Call it before the states grow."""
        patches = []
        for at, feed in enumerate(feeds):
            start, stop = feed.state.length, feed.state.length + len(feed.tokens)
            for number, (image, positions) in enumerate(() if feed.decoding else feed.images, 1):
                first, last = np.searchsorted(positions, [start, stop])
                if first < last:
                    features = self._features(feed.state, image, number)
                    patches.append(
                        Patch(at, positions[first:last].astype(np.int32), features[:, first:last])
                    )
                    if last < len(positions):
                        self._unfinished[feed.state] = image.digest, features
        return patches

    def forget(self, state: State) -> None:
        self._unfinished.pop(state, None)

    @contextmanager
    def inserted(
        self, patches: Sequence[Patch], plan: Plan, appends: Sequence[Append]
    ) -> Iterator[None]:
        """While it lasts, the language model gets these features in their rows."""
        rows = np.concatenate(
            [
                each.positions - appends[each.append].start + plan.first_rows[each.append]
                for each in patches
            ]
        )
        index = to_device(np.sort(rows).astype(np.int64), self._device)
        features = torch.cat([each.features for each in patches], 1)
        features = features[:, to_device(np.argsort(rows), self._device)]

        def insert(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embeddings = kwargs["inputs_embeds"]
            embeddings[0, index] = features[0].to(embeddings.dtype)
            if len(features) > 1:
                marked = torch.zeros_like(embeddings[..., 0], dtype=torch.bool)
                kwargs["visual_pos_masks"] = marked.index_fill_(1, index, True)
                kwargs["deepstack_visual_embeds"] = list(features[1:])
            return args, kwargs

        with self._network.decoder.register_forward_pre_hook(insert, with_kwargs=True):
            yield

    def _features(self, state: State, image: Image, number: int) -> Tensor:
        digest, features = self._unfinished.pop(state, ("", None))
        if digest == image.digest:
            return features
        try:
            inputs = self._processor(images=[pictures.decode(image.data)], return_tensors="pt")
        except (InputError, ValueError) as error:
            raise BadFeedError(state, f"Image {number} cannot be read: {error}.") from None
        names = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
        tensors = {name: inputs[name].to(self._device) for name in names if name in inputs}
        with torch.no_grad():
            output = self._network.module.base_model.get_image_features(**tensors, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([level[0] for level in levels])
        if features.shape[1] != image.tokens:
            reason = f"the model makes {features.shape[1]} tokens of it, and not {image.tokens}"
            raise BadFeedError(state, f"Image {number} cannot be read: {reason}.")
        return features


def both_ways(feeds: Sequence[Feed], appends: Sequence[Append]) -> list[tuple[int, int, int]]:
    """For `plan_pass`: the ranges of this pass whose tokens all see each other."""
    ranges = []
    for at, (feed, (start, tokens, _)) in enumerate(zip(feeds, appends, strict=True)):
        for placed in () if feed.decoding else feed.images:
            if (
                placed.image.is_one_feed
                and placed.start < start + len(tokens)
                and start < placed.stop
            ):
                if placed.stop > start + len(tokens):
                    raise ValueError("a pass must not end within this model's image")
                ranges.append((at, max(placed.start, start), placed.stop))
    return ranges


def rotary_positions(feeds: Sequence[Feed], plan: Plan) -> Ints | None:
    """Each row's place in time, height and width. None where all three are its position."""
    if not any(feed.images and feed.images[0].image.grid for feed in feeds):
        return None
    axes = np.tile(plan.positions, (3, 1))
    for feed, first in zip(feeds, plan.first_rows.tolist(), strict=True):
        rows = slice(first, first + len(feed.tokens))
        _move_past(feed.images, plan.positions[rows], axes[:, rows])
    return axes


def _move_past(images: Sequence[PlacedImage], positions: Ints, axes: Ints) -> None:
    """An image takes only as many positions as its longer side has tokens."""
    for placed in images:
        assert placed.image.grid is not None
        (height, width), offsets = placed.image.grid, positions - placed.start
        if offsets[0] >= height * width:
            axes += max(height, width) - height * width
            continue
        inside = (offsets >= 0) & (offsets < height * width)
        own = offsets[inside]
        axes[:, inside] += np.stack([0 * own, own // width, own % width]) - own
        axes[:, offsets >= height * width] += max(height, width) - height * width
