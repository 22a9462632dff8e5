"""From labels as written to values on a scale."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from coral_lightning.data.read.listing import name_key
from coral_lightning.data.read.tables import parse_number, refuse_ambiguous_numbers
from coral_lightning.errors import UserError, listing, paste
from coral_lightning.ordinal.scale import MAX_RANKS, Scale
from coral_lightning.settings import as_list

GRADE_NAME = re.compile(r"(grade|stage|level|class|score|severity|mayo|kl)[ _-]?[\d.]+", re.IGNORECASE)
_MERGED = " or "
_LEAST_MARGIN = 4  # a rater with few images may have used few grades
_RANGE = re.compile(r"[<>]?=? ?[\d.]+( ?(-|\N{EN DASH}|to) ?[\d.]+|\+)?|[(\[][\d.]+ ?[,-] ?[\d.]+[)\]]")
_NUMBER_IN_WORDS = re.compile(r"(?:(?<![a-zA-Z\d.])-)?\d*\.?\d+")


def label_key(text: str) -> float | str:
    """Equal for two spellings of one label: 2 and 2.0, Mild and mild."""
    number = parse_number(text.strip())
    return name_key(" ".join(text.split())) if number is None else number


def scale_from_ranks(ranks: Sequence[object]) -> Scale:
    """An inner list of labels becomes one rank, such as "1 or 2"."""
    labels = [label for rank in ranks for label in as_list(rank) or [None]]
    if any(label is None for label in labels):
        raise UserError("dataset.ranks holds null. If that word is a label, put it in quotes: ['null',...].")
    texts = [_MERGED.join(str(label).strip() for label in as_list(rank)) for rank in ranks]
    keys = [label_key(text) for text in texts]
    if len({label_key(str(label)) for label in labels}) < len(labels):
        raise UserError(f"dataset.ranks names a rank twice: {texts}.")
    numbers = [key for key in keys if isinstance(key, float)]
    return Scale.of_numbers(numbers) if len(numbers) == len(keys) else Scale(tuple(texts))


def scale_from_labels(table: pd.DataFrame, step: float | None = None) -> Scale:
    """The sorted distinct numbers, or every `step` across them. Words are ordered only by numbers in them."""
    keys = _label_keys(table)
    words = [text for text, key in keys.items() if isinstance(key, str)]
    if not words:
        numbers = sorted({float(key) for key in keys.values()})
        refuse_codes(table, step)
        if "rater" in table:
            _refuse_odd_ratings(table, table["label"].map(keys).astype(float))
        if step is not None:
            return _stepped_scale(numbers[0], numbers[-1], step)
        _refuse_continuous(numbers, len(table))
        return Scale.of_numbers(numbers)
    spellings = list({key: text for text, key in reversed(keys.items())}.values())[::-1]
    if len(spellings) > MAX_RANKS and len(words) > len(keys) / 2:
        raise UserError(
            f"The labels take {len(spellings):,} distinct values, such as {words[0]!r}; "
            f"the limit is {MAX_RANKS:,} ranks. Is this the right column?"
        )
    spellings.sort(key=_numbers_in)
    if step is None and _numbers_give_the_order(spellings):
        return Scale(tuple(spellings))
    remedy = f"Give the scale, reordered so that the lowest comes first:\n  {paste('dataset.ranks', spellings[:100])}"
    if len(words) == len(keys):
        raise UserError(f"The labels are words, so their order is not known.\n{remedy}")
    raise UserError(
        f"Some labels are not numbers:\n{_describe_rows(table, words)}\nMend them, or leave them out:\n"
        f"  {paste('dataset.exclude', words[:20])}" + (f"\nOr: {remedy}" if len(spellings) <= 20 else "")
    )


def values_by_label(scale: Scale) -> dict[float | str, float]:
    """The value of each label on a scale, by its `label_key`. A merged rank also stands for each of its parts."""
    pairs = list(zip(map(str, scale.ranks), scale.values.tolist(), strict=True))
    parts = {label_key(part): value for rank, value in pairs for part in rank.split(_MERGED)}
    return parts | {label_key(rank): value for rank, value in pairs}


def label_values(table: pd.DataFrame, scale: Scale, allow_other_numbers: bool = False) -> np.ndarray:
    """Each row's value on the scale."""
    keys = _label_keys(table)
    known = values_by_label(scale)
    if allow_other_numbers and scale.is_numeric:
        known |= {key: key for key in keys.values() if isinstance(key, float)}
    if unknown := [text for text, key in keys.items() if key not in known]:
        raise UserError(
            f"Some labels are not on the scale {scale}:\n{_describe_rows(table, unknown)}\nMend them, add them to "
            f"dataset.ranks, or leave them out:\n  {paste('dataset.exclude', unknown[:20])}"
        )
    return table["label"].map({text: known[key] for text, key in keys.items()}).to_numpy(np.float64)


def refuse_codes(table: pd.DataFrame, step: float | None, known: Iterable[float] = ()) -> None:
    """Stop at a number such as -1 or 99 that stands apart from the others, since it often means "not graded".

    The ranks that a model has are `known` to be grades.
    """
    known = set(known)
    numbers = sorted({key for key in _label_keys(table).values() if isinstance(key, float)} | known)
    low, high = numbers[0], numbers[-1]
    is_low_code = len(numbers) > 2 and re.fullmatch(r"-(1|9+)", f"{low:g}") and numbers[1] >= 0 and high != -low
    is_short_scale = (3 if high == 9 else 2) < len(numbers) <= 21 and numbers[-2] - low <= len(numbers)
    is_high_code = is_short_scale and re.fullmatch(r"9+|88+|255", f"{high:g}") and high - numbers[-2] >= 4
    if codes := [code for code, is_code in ((low, is_low_code), (high, is_high_code)) if is_code and code not in known]:
        texts = [text for text in table["label"].unique() if label_key(text) in codes]
        scale = Scale.of_numbers(numbers) if step is None else _stepped_scale(low, high, step)
        raise UserError(
            f"The label {' and '.join(texts)} stands apart from the others, as a code for a missing grade does:\n"
            f"{_describe_rows(table, texts, most=3)}\nIf it is such a code, leave it out:\n"
            f"  {paste('dataset.exclude', [int(code) for code in codes])}\n"
            f"If it is a grade, give the scale:\n  {paste('dataset.ranks', list(scale.ranks))}"
        )


def _refuse_odd_ratings(table: pd.DataFrame, values: pd.Series) -> None:
    """Stop at ratings that lie further outside the range of all the other raters than that range is wide."""
    ranges = values.groupby(table["rater"].to_numpy()).agg(["min", "max"])
    for rater in {ranges["min"].idxmin(), ranges["max"].idxmax()} if len(ranges) > 1 else ():
        low, high = ranges["min"].drop(rater).min(), ranges["max"].drop(rater).max()
        margin = max(high - low, _LEAST_MARGIN)
        if len(odd := table[~values.between(low - margin, high + margin).to_numpy()]):
            raise UserError(
                f"The other raters grade from {low:g} to {high:g}, but {rater!r} gives:\n"
                f"{_describe_rows(odd, list(odd['label'].unique()), most=5)}\nMend these, or drop that rater if it is "
                "no column of grades. If they are grades, give the whole scale as dataset.ranks."
            )


def _stepped_scale(low: float, high: float, step: float) -> Scale:
    if not 0 < step < math.inf or (high - low) / step >= MAX_RANKS:
        raise UserError(
            f"dataset.step={step} must be positive, and cut {low:g} to {high:g} into under {MAX_RANKS:,} ranks."
        )
    if round(low / step) == round(high / step):
        raise UserError(f"dataset.step={step:g} is too large for labels from {low:g} to {high:g}.")
    return Scale.of_numbers(round(step * count, 10) for count in range(round(low / step), round(high / step) + 1))


def _refuse_continuous(numbers: list[float], images: int) -> None:
    """Most values of a continuous score occur once or twice, and would each become a rank."""
    few, many = (200, MAX_RANKS) if all(map(float.is_integer, numbers)) else (20, 100)
    if len(numbers) > min(many, max(few, images / 2)):
        rough = (numbers[-1] - numbers[0]) / 25
        step = max(size for factor in (1, 2, 5) if (size := factor * 10 ** math.floor(math.log10(rough))) <= rough)
        raise UserError(
            f"The labels take {len(numbers):,} distinct values from {numbers[0]:g} to {numbers[-1]:g}, as a "
            f"continuous score does. Choose the size of a rank, such as:\n  dataset.step={step:g}"
        )


def _numbers_in(text: str) -> tuple[float, float]:
    """The first and the last. Words with none sort first, as "none" usually should."""
    numbers = [float(number) for number in _NUMBER_IN_WORDS.findall(text)] or [-math.inf]
    return numbers[0], numbers[-1]


def _numbers_give_the_order(labels: list[str]) -> bool:
    """True of ranges, and of one word for a grade with a number. Not of 5 mm and 1 cm, batch2, or Gleason's 3+4."""
    words = {match[1].lower() if (match := GRADE_NAME.fullmatch(label)) else "" for label in labels}
    are_alike = all(map(_RANGE.fullmatch, labels)) or (len(words) == 1 and "" not in words)
    return are_alike and len(set(map(_numbers_in, labels))) == len(labels)


def _label_keys(table: pd.DataFrame) -> dict[str, float | str]:
    keys = {text: label_key(text) for text in table["label"].unique()}
    if "" in keys:
        raise UserError(
            f"Some labels are empty:\n{_describe_rows(table, [''])}\nFill them in, or leave them out:\n"
            f"  {paste('dataset.exclude', [''])}"
        )
    refuse_ambiguous_numbers(keys, "the labels")
    return keys


def _describe_rows(table: pd.DataFrame, labels: list[str], most: int = 20) -> str:
    rows = table[table["label"].isin(labels)]
    numbers = [f"row {number}, " for number in rows["row"]] if "row" in rows else [""] * len(rows)
    cells = zip(numbers, rows["path"], rows["label"], strict=True)
    return listing([f"{number}{path}: {label!r}" for number, path, label in cells], most)
