"""Heads, backbones and readers by name, and the ways for a user's module to add to them."""

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from coral_lightning.errors import UserError
from coral_lightning.settings import FACE_SET_NAMES

Entry = TypeVar("Entry")


class Registry(dict[str, Any]):
    """Heads, backbones or readers by name. Their own modules add the built-in ones, whose names are reserved."""

    def __init__(self, kind: str, built_in: Iterable[str]) -> None:
        super().__init__()
        self.kind, self.built_in = kind, tuple(built_in)

    def __missing__(self, name: str) -> Any:
        raise UserError(
            f"The {self.kind} {name!r} is not known. Choose one of: {', '.join(self)}. If your own module registers "
            "it, add plugins=[module], or import that module first."
        )

    def adder(self, name: str) -> Callable[[Entry], Entry]:
        def add(entry: Entry) -> Entry:
            # Running a notebook's cell again may replace an entry, but a stored model's name must keep its meaning.
            if name in self.built_in:
                raise UserError(f"{name!r} is a built-in {self.kind}. Register yours under another name.")
            self[name] = entry
            return entry

        return add


HEADS = Registry("head", ["coral", "or_cnn", "cross_entropy", "corn", "regression", "soft_labels"])
BACKBONES = Registry("backbone", ["tiny"])
READERS = Registry("dataset", ["folder", "table", "synthetic", *FACE_SET_NAMES])


def register_head(name: str) -> Callable[[Entry], Entry]:
    """Make your own head available as `head=NAME`.

    Args:
        name: Any name that no built-in head has. Checkpoints store it.

    Returns:
        A decorator for a subclass of `OrdinalHead`.

    Example:
        >>> from torch import nn
        >>> from coral_lightning import OrdinalHead, register_head
        >>> @register_head("independent")
        ... class Independent(OrdinalHead):
        ...     def __init__(self, in_features, num_ranks):
        ...         super().__init__(in_features, num_ranks)
        ...         self.linear = nn.Linear(in_features, num_ranks - 1)
    """
    return HEADS.adder(name)


def register_backbone(name: str) -> Callable[[Entry], Entry]:
    """Make your own backbone available as `backbone=NAME`.

    Args:
        name: Any name that no built-in backbone has. Checkpoints store it.

    Returns:
        A decorator for a function of `image_size` and `pretrained`. That function returns a module which turns
        ImageNet-normalised images of (n, 3, height, width) into features of (n, m).

    Example:
        >>> from torch import nn
        >>> from coral_lightning import register_backbone
        >>> @register_backbone("one_layer")
        ... def one_layer(image_size, pretrained):
        ...     return nn.Sequential(nn.Conv2d(3, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    """
    return BACKBONES.adder(name)


def register_reader(name: str) -> Callable[[Entry], Entry]:
    """Make your own way of listing images available as `dataset=NAME`.

    Args:
        name: Any name that no built-in dataset has.

    Returns:
        A decorator for a function that takes the `dataset.*` keys, as attributes of one object, and returns a `Source`.

    Example:
        >>> import os
        >>> import pandas as pd
        >>> from coral_lightning import Source, register_reader
        >>> @register_reader("first_digit")
        ... def first_digit(settings):
        ...     names = os.listdir(settings.root)
        ...     return Source(settings.root, pd.DataFrame({"path": names, "label": [name[0] for name in names]}))
    """
    return READERS.adder(name)


def import_plugins(modules: Iterable[str]) -> None:
    """Import the modules that `plugins` names. An installed module comes before one in the working folder."""
    for module in modules:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            import_module(str(module).removesuffix(".py"))
        except ModuleNotFoundError as error:
            raise UserError(
                f"The plugin {module} cannot be imported: {error}. Run from its folder, or add that to PYTHONPATH."
            ) from error
