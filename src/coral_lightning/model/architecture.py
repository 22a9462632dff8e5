"""The description of a network. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """All that it takes to rebuild a network for its stored weights."""

    backbone: str
    head: str
    num_ranks: int
    image_size: int
    ordered: bool = True
    normalize: bool = True
    stages: int | None = None  # how many of the backbone's stages are kept, if not all
