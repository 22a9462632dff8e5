"""The labels in a table: one column, a template, columns of votes, raters or targets, or a row for each rating."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from coral_lightning.data.read.columns import Cells, one_hot_problem
from coral_lightning.data.read.source import text_frame
from coral_lightning.data.read.tables import could_be_decimal_comma, parse_number, refuse_ambiguous_numbers
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings, as_list

_BLANKS = ["", "na", "nan", "n/a", "#n/a"]  # as R, pandas and Excel write them


class Labels(NamedTuple):
    """Either one label for each row, or ratings that have the `place` of their row, a `target` and a `rater`."""

    plain: pd.Series | None
    ratings: pd.DataFrame | None
    columns: set  # the numbers of the columns that were read


def wanted_columns(settings: DatasetSettings) -> dict[str, str | int]:
    """The columns that the keys for labels name, by their roles."""
    if settings.raters and (settings.targets or settings.rater_column is not None):
        raise UserError(
            "dataset.raters names the columns of one target. With several targets, give each rating its own row, and "
            "use dataset.rater_column."
        )
    several = settings.raters or settings.targets
    if several and len({str(column).casefold() for column in several}) < len(several):
        raise UserError(f"dataset.{'raters' if settings.raters else 'targets'} names a column twice: {several}.")
    columns = [*(several or [settings.label_column])]
    wanted = {"label" + f" {number}" * (number > 0): column for number, column in enumerate(columns)}
    return wanted | ({} if settings.rater_column is None else {"rater": settings.rater_column})


def vote_columns(settings: DatasetSettings) -> list[str]:
    """The names that the columns have if they hold votes for the ranks."""
    ranks = [] if settings.raters or settings.targets else settings.ranks_of("") or []
    return [str(label) for rank in ranks for label in as_list(rank)]


def read_labels(cells: Cells, wanted: dict[str, str | int], settings: DatasetSettings, taken: set) -> Labels:
    """Read the label columns among `wanted`. `taken` holds the numbers of the columns that have other roles."""
    ranks = vote_columns(settings)
    if "{" not in str(wanted["label"]) and ranks:
        names = ranks + [name for name in map(str, as_list(settings.exclude)) if name in cells.header]
        marks, index = [cells.index("label", name) for name in names], cells.index("label", wanted["label"])
        if None not in marks and (index is None or index in marks):
            return Labels(None, _votes(cells, marks, names), set(marks))
    read = {column: cells.texts("label", column) for role, column in wanted.items() if role.startswith("label")}
    used = set().union(*(indices for _, indices in read.values()))
    if not (settings.raters or settings.targets or "rater" in wanted):
        texts, indices = read[wanted["label"]]
        if "{" not in str(wanted["label"]):
            _refuse_misreadings(cells, next(iter(indices)), taken)
        return Labels(pd.Series(texts, dtype=object), None, used)

    raters, indices = cells.texts("rater", wanted["rater"]) if "rater" in wanted else ([""] * len(cells.frame), set())
    frames = []
    for column, (texts, _) in read.items():
        name = cells.name(column) if isinstance(column, int) else column
        owner = {"target": name if settings.targets else "", "rater": name if settings.raters else np.array(raters)}
        frames.append(text_frame(label=texts).assign(place=range(len(texts)), weight=1.0, **owner))
    ratings, grades = pd.concat(frames), [str(rank).lower() for rank in settings.ranks_of("") or []]
    is_blank = ratings["label"].str.lower().isin([word for word in _BLANKS if word not in grades])
    if empty := [name for name, blanks in is_blank.groupby(ratings["target"].to_numpy()) if blanks.all()]:
        raise UserError(f"{cells.file} has no label in the column {empty[0] or wanted['label']!r}.")
    return Labels(None, ratings[~is_blank], used | indices)


def _refuse_misreadings(cells: Cells, index: int | None, taken: set) -> None:
    frame = cells.frame.reset_index(drop=True)
    assert index is not None
    if problem := one_hot_problem(cells.header, frame, index):
        raise UserError(f"In {cells.file}, the column {cells.name(index)!r} marks one class alone. {problem}")
    if not cells.header and index + 1 in frame and index + 1 not in taken:
        whole, fraction = frame[index], frame[index + 1]
        are_digits = whole.str.fullmatch(r"-?\d+").all() and fraction.str.fullmatch(r"\d+").all()
        if are_digits and could_be_decimal_comma(cells.file, whole[0], fraction[0]):
            raise UserError(
                f"In {cells.file}, {whole[0]},{fraction[0]} may be one label with a decimal comma, or two columns. "
                "Write decimals with a point, or add a header row."
            )


def _votes(cells: Cells, indices: list, names: list[str]) -> pd.DataFrame:
    texts = cells.frame[indices]
    distinct = pd.unique(texts.to_numpy().ravel())
    refuse_ambiguous_numbers(distinct, str(cells.file))
    votes = texts.map({text: parse_number(text.removesuffix("%") or "0") for text in distinct}.get).to_numpy(float)
    if len(wrong := texts.index[~(votes >= 0).all(1)]):
        raise UserError(f"In {cells.file}, rows {wrong[:10].tolist()} hold something other than a count of votes.")
    if np.isin(votes, (0, 1)).all() and len(unclear := texts.index[votes.sum(1) > 1]):
        raise UserError(f"In {cells.file}, rows {unclear[:10].tolist()} mark several of the one-hot columns.")
    places, columns = np.nonzero(votes)
    # Shares and percentages do not say how many raters there were, so each row of them counts as one.
    totals = votes.sum(1)
    are_shares = (votes != votes.round()).any() or (np.abs(totals[totals > 0] - 100) < len(names)).all()
    weights = votes[places, columns] / (totals[places] if are_shares else 1)
    return text_frame(label=np.array(names)[columns].tolist()).assign(place=places, weight=weights, target="", rater="")
