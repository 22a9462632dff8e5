"""Images that a table lists more than once: by mistake, or with a row for each rating."""

from pathlib import Path

import pandas as pd

from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.source import ATTRIBUTE, Source
from coral_lightning.errors import UserError, listing


def one_row_for_each_image(source: Source, file: Path, ratings: pd.DataFrame | None, rows_are_ratings: bool) -> None:
    """Drop the repeated rows of a source, and give it the ratings. Rows that contradict each other are refused."""
    table = source.table
    repeated = table[table["path"].duplicated(keep=False) & table["found"]]
    facts = repeated.assign(label=repeated["label"].map(lambda text: str(label_key(text))))
    versions = facts.drop_duplicates([name for name in ("path", "label", "group", "split", "case") if name in table])
    clashes = versions[versions["path"].duplicated(keep=False)]
    if ratings is not None:
        unique = ratings.drop_duplicates(["path", "target", "rater", "label", "weight"])
        if rows_are_ratings:  # a row that names no rater is another person's rating, even if it looks the same
            unique = pd.concat([unique[unique["rater"] != ""], ratings[ratings["rater"] == ""]])
            _refuse_second_readings(unique[unique["rater"] != ""], file)
        elif clashes.empty:
            is_clash = unique.groupby(["path", "target", "rater"])["row"].transform("nunique").to_numpy() > 1
            clashes = unique[is_clash].drop_duplicates(["path", "row"])
        source.ratings = {name: unique[unique["target"] == name] for name in pd.unique(ratings["target"])}
    if len(clashes):
        lines = [f"{path}: rows {rows.tolist()}" for path, rows in clashes.groupby("path")["row"]]
        hint = "If each row is one rater's, add dataset.rater_column. If it is a box, add dataset.box_columns."
        raise UserError(
            f"{file} lists images more than once with different labels, groups or splits. "
            f"Keep one row for each:\n{listing(lines, most=20)}" + f"\n{hint}" * (not rows_are_ratings)
        )
    source.table = table.drop_duplicates("path")
    if rows_are_ratings:  # a column that varies within an image describes the rating
        attributes = [name for name in table if name.startswith(ATTRIBUTE)]
        varying = [name for name in attributes if len(table.drop_duplicates(["path", name])) > len(source.table)]
        source.table = source.table.drop(columns=varying)
    elif len(source.table) < len(table):
        source.notes.append(f"{len(table) - len(source.table):,} repeated rows were read once.")


def _refuse_second_readings(ratings: pd.DataFrame, file: Path) -> None:
    """Two readings by one rater would pass for two raters who agree unusually well."""
    keys = ["path", "target", "rater"]
    twice = ratings[ratings.duplicated(keys, keep=False)]
    twice = twice[twice.assign(label=twice["label"].map(label_key)).groupby(keys)["label"].transform("nunique") > 1]
    if len(twice):
        lines = [f"{path}, by {rater}: rows {rows.tolist()}" for (path, _, rater), rows in twice.groupby(keys)["row"]]
        raise UserError(
            f"In {file}, a rater gives one image different grades:\n{listing(lines, most=10)}\nKeep one reading of "
            "each, or count each round as a rater of its own, as in 'dataset.rater_column={reader}-{round}'."
        )
