"""What each image processor makes of an image of a given size.

Source: transformers' image_processing_*.py and processing_*.py. Each reads the settings of the whole processor and of
its image processor, which are alike in a model's files and in a live object.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from grpo_launch.facts.images import Image, Size

Settings = Mapping[str, Any]

_LONGEST_ASPECT_RATIO = 200


class RejectedImageError(Exception):
    """The processor raises for an image of this shape."""


@dataclass(frozen=True)
class ImageProcessor:
    placeholder: str  # the one token that a chat template writes for an image
    process: Callable[[Size], Image]
    margin: str = ""  # text that is put on both sides of an image, and may merge with its neighbours


def within_an_area(processor: Settings, image: Settings) -> ImageProcessor:
    """Qwen's: sides are rounded to whole tokens, and scaled if the area is out of range."""
    size = image.get("size") or {}
    least = int(image.get("min_pixels") or size.get("shortest_edge") or 56 * 56)
    most = int(image.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280)
    step = int(image.get("patch_size", 14) * image.get("merge_size", 2))

    def process(stored: Size) -> Image:
        if max(stored) / min(stored) > _LONGEST_ASPECT_RATIO:
            raise RejectedImageError(f"one side is over {_LONGEST_ASPECT_RATIO} times the other")
        grid = [round(side / step) for side in stored]
        if math.prod(grid) * step**2 > most:
            shrink = math.sqrt(math.prod(stored) / most)
            grid = [max(1, math.floor(side / shrink / step)) for side in stored]
        elif math.prod(grid) * step**2 < least:
            grow = math.sqrt(least / math.prod(stored))
            grid = [math.ceil(side * grow / step) for side in stored]
        return Image(stored, math.prod(grid), Size(grid[0] * step, grid[1] * step))

    return ImageProcessor(processor.get("image_token") or "<|image_pad|>", process)


def one_size(processor: Settings, image: Settings) -> ImageProcessor | None:
    """Gemma's. None with pan and scan, whose crops are not counted."""
    if image.get("do_pan_and_scan"):
        return None
    size = image.get("size") or {"width": 224, "height": 224}
    tile, tokens = Size(int(size["width"]), int(size["height"])), int(processor.get("image_seq_length", 256)) + 2
    placeholder = processor.get("boi_token") or "<start_of_image>"
    return ImageProcessor(placeholder, lambda stored: Image(stored, tokens, tile), margin="\n\n")


def within_a_side(processor: Settings, image: Settings) -> ImageProcessor:
    """Pixtral's: the longer side is capped, and a marker ends each row of tokens."""
    size = image.get("size") or {"longest_edge": 1024}
    most = [int(size.get("longest_edge") or size[side]) for side in Size._fields]
    step = int(processor.get("patch_size", 16) * processor.get("spatial_merge_size", 1))

    def process(stored: Size) -> Image:
        shrink = max(1, stored.width / most[0], stored.height / most[1])
        columns, rows = (math.ceil(math.floor(side / shrink) / step) for side in stored)
        if not columns * rows:
            raise RejectedImageError("its shorter side shrinks to nothing")
        return Image(stored, (columns + 1) * rows, Size(columns * step, rows * step))

    return ImageProcessor(processor.get("image_token") or "[IMG]", process)


def in_tiles(processor: Settings, image: Settings) -> ImageProcessor:
    """Llama 4's: the grid of tiles that scales the image least, each with a marker, and then a thumbnail."""
    side, most = int((image.get("size") or {"height": 336})["height"]), int(image.get("max_patches", 16))
    shuffle = processor.get("downsample_ratio") or round(processor.get("pixel_shuffle_ratio", 0.5) ** -2)
    tile_tokens = int((side // processor.get("patch_size", 14)) ** 2 // shuffle)
    grids = [(columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1)]
    upscale = max if image.get("resize_to_max_canvas") else min

    def process(stored: Size) -> Image:
        scales = [(min(x * side / stored.width, y * side / stored.height), x * y) for x, y in grids]
        enlarging = [scale for scale, _ in scales if scale >= 1]
        best = upscale(enlarging) if enlarging else max(scales)[0]
        tiles = min(count for scale, count in scales if scale == best)
        tiles = tiles if tiles > 1 else 0  # the thumbnail is all there is of a small image
        return Image(stored, tiles * (tile_tokens + 1) + tile_tokens + 3, Size(side, side), tiles + 1)

    return ImageProcessor(processor.get("image_token") or "<|image|>", process)
