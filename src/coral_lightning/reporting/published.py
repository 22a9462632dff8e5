"""The paper's results, which compare with a run only if it used the paper's split."""

import hashlib

from coral_lightning.data.read.listing import name_key

# Test MAE and RMSE of Cao, Mirjalili and Raschka (2020). UTKFace is in early versions of the paper only.
_RESULTS: dict[str, dict[str, tuple[float, float | None]]] = {
    "morph2": {"cross_entropy": (3.34, 4.74), "or_cnn": (2.83, 3.97), "coral": (2.64, 3.65)},
    "afad": {"cross_entropy": (3.59, 5.03), "or_cnn": (3.51, 4.75), "coral": (3.47, 4.71)},
    "cacd": {"cross_entropy": (5.65, 8.07), "or_cnn": (5.38, 7.70), "coral": (5.25, 7.48)},
    "utkface": {"coral": (5.47, None)},
}
# Digests of the file names in the published test list, and in the other lists. AFAD goes by its test list alone.
_SPLITS: dict[str, tuple[str, str | None]] = {
    "morph2": ("e4b9015cfcb79967", "1f5bad6ff5e48041"),
    "afad": ("bc39916a760e64ed", None),
    "cacd": ("d6caa8b5644be7ca", "7c69807c0e571090"),
    "utkface": ("0e56a4eeae18fe42", "12d2c659f17bd1b5"),
}


def published_result(dataset: str, head: str, splits: list[dict[str, str]]) -> tuple[float | None, float | None]:
    """`splits` holds the rows of a run's splits.csv."""
    if head not in _RESULTS.get(dataset, {}):
        return None, None
    test, rest = (_digest([row for row in splits if (row["split"] == "test") == is_test]) for is_test in (True, False))
    return _RESULTS[dataset][head] if _SPLITS[dataset] in ((test, rest), (test, None)) else (None, None)


def _digest(rows: list[dict[str, str]]) -> str:
    names = sorted(name_key(row["path"].rpartition("/")[2]) for row in rows)
    return hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]
