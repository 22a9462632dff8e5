"""From labels as written to values on a scale."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from coral_lightning.data.listing import name_key
from coral_lightning.data.tables import parse_number, refuse_ambiguous_commas
from coral_lightning.errors import UserError, listing
from coral_lightning.ordinal.scale import MAX_RANKS, Scale


def label_key(text: str) -> float | str:
    """Equal for two spellings of one label: 2 and 2.0, Mild and mild."""
    number = parse_number(text.strip())
    return name_key(" ".join(text.split())) if number is None else number


def scale_from_ranks(ranks: Sequence[object]) -> Scale:
    if any(rank is None for rank in ranks):
        raise UserError("dataset.ranks holds null. If that word is a label, put it in quotes: ['null',...].")
    texts = [str(rank).strip() for rank in ranks]
    keys = [label_key(text) for text in texts]
    if len(set(keys)) < len(keys):
        raise UserError(f"dataset.ranks names a rank twice: {texts}.")
    numbers = [key for key in keys if isinstance(key, float)]
    return Scale.of_numbers(numbers) if len(numbers) == len(keys) else Scale(tuple(texts))


def scale_from_labels(table: pd.DataFrame) -> Scale:
    """The sorted distinct numbers. Words have no order that can be guessed."""
    keys = _label_keys(table)
    words = [text for text, key in keys.items() if isinstance(key, str)]
    if not words:
        return Scale.of_numbers(sorted({float(key) for key in keys.values()}))
    spellings = list({key: text for text, key in reversed(keys.items())}.values())[::-1]
    if len(spellings) > MAX_RANKS:
        raise UserError(
            f"The labels take {len(spellings):,} distinct values, such as {words[0]!r}; "
            f"the limit is {MAX_RANKS:,} ranks. Is this the right column?"
        )
    override = ",".join(text if text.isalnum() and text.isascii() else repr(text) for text in spellings)
    remedy = f'Give the scale, reordered so that the lowest comes first:\n  "dataset.ranks=[{override}]"'
    if len(words) == len(keys):
        raise UserError(f"The labels are words, so their order is not known: {', '.join(spellings)}.\n{remedy}")
    raise UserError(f"Some labels are not numbers:\n{_places(table, words)}\nMend them, or: {remedy}")


def label_values(table: pd.DataFrame, scale: Scale, allow_other_numbers: bool = False) -> np.ndarray:
    """Each row's value on the scale."""
    keys = _label_keys(table)
    known = {label_key(str(rank)): value for rank, value in zip(scale.ranks, scale.values, strict=True)}
    if allow_other_numbers and scale.is_numeric:
        known |= {key: key for key in keys.values() if isinstance(key, float)}
    if unknown := [text for text, key in keys.items() if key not in known]:
        raise UserError(
            f"Some labels are not on the scale {scale}:\n{_places(table, unknown)}\n"
            "Mend them or, when training, add them to dataset.ranks."
        )
    return table["label"].map({text: known[key] for text, key in keys.items()}).to_numpy(np.float64)


def _label_keys(table: pd.DataFrame) -> dict[str, float | str]:
    keys = {text: label_key(text) for text in table["label"].unique()}
    if "" in keys:
        raise UserError(f"Some labels are empty. Fill them in or remove the rows:\n{_places(table, [''])}")
    refuse_ambiguous_commas(keys, "the labels")
    return keys


def _places(table: pd.DataFrame, labels: list[str]) -> str:
    rows = table[table["label"].isin(labels)]
    numbers = [f"row {number}, " for number in rows["row"]] if "row" in rows else [""] * len(rows)
    cells = zip(numbers, rows["path"], rows["label"], strict=True)
    return listing([f"{number}{path}: {label!r}" for number, path, label in cells], most=20)
