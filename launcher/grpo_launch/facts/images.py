"""Images, as their headers give them and as a model's processor hands them on."""

from dataclasses import dataclass
from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class Image:
    stored: Size
    tokens: int  # in the prompt, with the markers that the processor adds
    tile: Size  # resized. The vision tower attends within a tile
    tiles: int = 1


@dataclass(frozen=True)
class RowImages:
    row: int  # counted from 1
    images: tuple[Image, ...]

    @property
    def tokens(self) -> int:
        return sum(image.tokens for image in self.images)


@dataclass(frozen=True)
class ResizedApart:
    """An image of which the script's processor and the one in the model's files make different numbers of tokens."""

    row: int
    stored: Size
    script_tokens: int
    files_tokens: int


@dataclass(frozen=True)
class Images:
    """Of one split."""

    heaviest: tuple[RowImages, ...]  # the rows with the most image tokens, in that order
    largest: RowImages  # the one image with the most, and its row
    are_all_counted: bool = True
    resized_apart: ResizedApart | None = None
