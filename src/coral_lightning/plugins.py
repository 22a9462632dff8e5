"""Heads, backbones and readers by name, and the ways for a user's module to add to them."""

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from coral_lightning.errors import UserError

Entry = TypeVar("Entry")


class Registry(dict[str, Any]):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def __missing__(self, name: str) -> Any:
        raise UserError(
            f"The {self.kind} {name!r} is not known. Choose one of: {', '.join(self)}. If your own module registers "
            "it, add plugins=[module], or import that module first."
        )

    def adder(self, name: str) -> Callable[[Entry], Entry]:
        def add(entry: Entry) -> Entry:
            # Running a notebook's cell again may replace an entry, but a stored model's name must keep its meaning.
            if _is_ours(self.get(name)) and not _is_ours(entry):
                raise UserError(f"{name!r} is a built-in {self.kind}. Register yours under another name.")
            self[name] = entry
            return entry

        return add


def _is_ours(entry: Any) -> bool:
    return getattr(entry, "__module__", "").startswith(f"{__package__}.")


HEADS, BACKBONES, READERS = Registry("head"), Registry("backbone"), Registry("dataset")


def register_head(name: str) -> Callable[[Entry], Entry]:
    """Decorates a subclass of `OrdinalHead`, which `head=NAME` then chooses."""
    import_module("coral_lightning.model.heads")
    return HEADS.adder(name)


def register_backbone(name: str) -> Callable[[Entry], Entry]:
    """Decorates a function of `image_size` that returns a module from images (n, 3, size, size) to features (n, m)."""
    import_module("coral_lightning.model.backbones")
    return BACKBONES.adder(name)


def register_reader(name: str) -> Callable[[Entry], Entry]:
    """Decorates a function from `DatasetSettings` to a `Source`, which `dataset=NAME` then chooses."""
    import_module("coral_lightning.data.read.readers")
    return READERS.adder(name)


def import_plugins(modules: Iterable[str]) -> None:
    """Installed modules come before those in the working folder."""
    for module in modules:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            import_module(str(module).removesuffix(".py"))
        except ModuleNotFoundError as error:
            raise UserError(
                f"The plugin {module} cannot be imported: {error}. Run from its folder, or add that to PYTHONPATH."
            ) from error
