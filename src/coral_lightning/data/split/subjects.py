"""Deciding which images show the same subject, and saying how that is known.

A key that the user gives wins. Next comes one whose name says that it is a subject. Otherwise the pixels judge: the
subject is the key that an image shares with its nearest neighbour far more often than chance would have it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammainc

from coral_lightning.data.split.keys import FEWEST_SUBJECTS, Key
from coral_lightning.data.split.neighbours import NeighbourSearch
from coral_lightning.system.digests import secret_digests, text_digests

HOW_TO_NAME = "name them with dataset.group_column, dataset.pattern or dataset.regex"

_QUERIES = 1000
_LEAST_RATIO, _LEAST_GAP = 2.3, 0.05  # on real sets, no key that was not a subject passed 1.7 times chance
_SIGNIFICANCE = 1e-5  # low, since about a hundred keys are tried
_MOST_SITES = 11  # a key with no more values than this may be a site, if a finer key shows within it
_LARGEST_PRECAUTION = 12  # images in one group
_MOST_KINDS = 4  # for each label


class Basis(StrEnum):
    """How the subjects are known."""

    GIVEN = "given"  # the user named the key
    NAMED = "named"  # the key's own name says what it is
    IMAGES = "images"  # the pixels show it
    PRECAUTION = "precaution"  # the groups are so small that keeping them together costs nothing
    UNCHECKED = "not checked"
    INDEPENDENT = "independent"  # the user said that there are no subjects


class Evidence(NamedTuple):
    """The share of images whose nearest neighbour has their value of a key, and the share that chance would give."""

    shared: float
    chance: float
    p_value: float

    @property
    def gap(self) -> float:
        return self.shared - self.chance

    @property
    def is_clear(self) -> bool:
        is_far = self.shared >= _LEAST_RATIO * self.chance or self.gap >= 0.8 * (1 - self.chance)
        return is_far and self.gap >= _LEAST_GAP and self.p_value < _SIGNIFICANCE


@dataclass(frozen=True)
class Subjects:
    """The subject of each image."""

    key: Key
    basis: Basis
    evidence: Evidence | None = None
    category: str = ""  # describes a key that shows in the pixels too, but seems to be no subject

    @staticmethod
    def none(images: int, basis: Basis, category: str = "") -> "Subjects":
        return Subjects(Key("", np.full(images, -1), str), basis, category=category)

    @property
    def codes(self) -> np.ndarray:
        return self.key.codes

    @cached_property
    def names(self) -> np.ndarray:
        """Each image's subject as the data spells it, or "". These may be patient ids, so no file may hold them."""
        return self.key.values[self.codes]

    @property
    def are_known(self) -> bool:
        """Whether a subject in two splits can be called a leak."""
        return self.basis in (Basis.GIVEN, Basis.NAMED, Basis.IMAGES)

    def public_names(self, paths: np.ndarray) -> np.ndarray:
        """The names themselves if the paths show them anyway, and otherwise pseudonyms."""
        if all(name in path.lower() for name, path in zip(self.names, paths, strict=True)):
            return self.names.copy()
        digests = secret_digests(text_digests(self.key.values[:-1]))
        return np.array([*(f"subject-{number % 2**48:012x}" for number in digests.tolist()), ""], object)[self.codes]

    def summary(self) -> dict[str, Any]:
        """What metrics.json says of the subjects."""
        facts = {"basis": str(self.basis), "key": self.key.description or None, "groups": len(self.key.sizes)}
        return facts | ({"shared": self.evidence.shared, "chance": self.evidence.chance} if self.evidence else {})

    def notes(self) -> list[str]:
        """What was kept together and why, in sentences."""
        alone = f", and {count:,} images in none" if (count := (self.codes < 0).sum()) else ""
        kept = f"Subjects are kept together by {self.key.description}: {len(self.key.sizes):,} groups{alone}."
        otherwise = f"If these are not the subjects, {HOW_TO_NAME}, or set dataset.groups=none."
        shared, chance, _ = self.evidence or (0, 0, 0)
        sentence = {
            Basis.GIVEN: f"{kept} You named them.",
            Basis.NAMED: f"{kept} Its name says that it is a subject. {otherwise}",
            Basis.IMAGES: f"{kept} The images show it: {shared:.0%} of them share it with the image that looks most "
            f"like them, where chance would give {chance:.1%}. {otherwise}",
            Basis.PRECAUTION: f"{kept} This is only a precaution: the images do not show that these are subjects, "
            f"so leaks of subjects were not checked. If there are subjects, {HOW_TO_NAME}.",
            Basis.UNCHECKED: "Subjects were not checked, because no column, folder or name shows them. If a subject "
            f"can have several images, {HOW_TO_NAME}. If none can, set dataset.groups=none.",
            Basis.INDEPENDENT: "Subjects were not checked, because dataset.groups=none says that there are none.",
        }[self.basis]
        category = (
            f"The images also resemble each other by {self.category}. It looks like a site, a camera or a diagnosis, "
            f"so it was not kept together. If it does mark the subjects, {HOW_TO_NAME}."
        )
        return [sentence, category] if self.category else [sentence]


def find_subjects(keys: Sequence[Key], ranks: np.ndarray, pictures: np.ndarray, thumbnails: np.ndarray) -> Subjects:
    """Choose at most one of the keys as the subject.

    Args:
        keys: The candidates. Of two that cut the images alike, the first is used.
        ranks: Each image's rank index.
        pictures: A number that each image shares with its copies.
        thumbnails: Each image's thumbnail.
    """
    distinct = {hash(key.codes.tobytes()): key for key in reversed(keys) if len(key.sizes) > 1}
    candidates = list(distinct.values())[::-1]
    named = [key for key in keys if _says_subject(key, ranks)]
    named.sort(key=lambda key: (-key.certainty, len(key.sizes) + (key.codes < 0).sum()))
    if repeated := [key for key in named if key.sizes.max() > 1]:
        return Subjects(repeated[0], Basis.NAMED)

    candidates = [key for key in candidates if key.sizes.max() > 1]
    key, evidence, category = _Judge(ranks, pictures, thumbnails).choose(candidates) if candidates else (None, None, "")
    if key:
        return Subjects(key, Basis.IMAGES, evidence, category)
    if named and named[0].certainty > 1:  # each image has its own patient, which an `image_id` does not say
        return Subjects(named[0], Basis.NAMED, category=category)
    if harmless := [key for key in candidates if _is_precaution(key, ranks)]:
        return Subjects(max(harmless, key=lambda key: (key.sizes - 1).sum()), Basis.PRECAUTION, category=category)
    return Subjects.none(len(ranks), Basis.UNCHECKED, category)


class _Judge:
    """Weighs keys by the pixels. It looks at one copy of each picture, since copies say nothing about subjects."""

    def __init__(self, ranks: np.ndarray, pictures: np.ndarray, thumbnails: np.ndarray) -> None:
        self.all_ranks, self.rows = ranks, np.sort(np.unique(pictures, return_index=True)[1])
        self.queries = np.random.default_rng(0).permutation(len(self.rows))[:_QUERIES]
        self.search = NeighbourSearch(thumbnails[self.rows], self.queries)
        self.neighbours = self.search.nearest_outside(np.arange(len(self.rows)))

    def choose(self, keys: list[Key]) -> tuple[Key | None, Evidence | None, str]:
        """The subject and its evidence, if any key shows, and the description of a category that shows too."""
        evidence = {key: self.weigh(key) for key in keys}
        shown = [key for key in keys if evidence[key].is_clear]
        shown = [key for key in shown if not key.is_doubtful or evidence[key].shared >= 0.5]
        shown.sort(key=lambda key: (key.is_doubtful, -evidence[key].gap))
        categories = [key for key in shown if key.is_category or _is_kind_of_label(key, self.all_ranks)]
        subjects = [key for key in shown if key not in categories]
        # A camera in every label's folder shows across the folders. Subjects that are numbered anew in each do not.
        crossed = [key for key in subjects if key.unqualified and self.beyond(key, [key.unqualified])[0].p_value < 0.01]
        subjects = [key for key in subjects if key not in crossed]
        if not subjects:
            return None, None, categories[0].description if categories else ""
        best = subjects[0]
        if len(best.sizes) <= _MOST_SITES:
            within = (key for key in subjects if len(key.sizes) > _MOST_SITES and self.weigh(key, best).is_clear)
            best = next(within, best)
        # A visit or an eye shows more clearly than its patient does, so go up while a coarser key still shows.
        while coarser := [key for key in subjects if _lies_above(key, best)]:
            shown = [key for key, found in zip(coarser, self.beyond(best, coarser), strict=True) if found.is_clear]
            if not shown:
                break
            best = shown[0]
        categories += [key for key in subjects if len(key.sizes) <= _MOST_SITES < len(best.sizes)]
        return best, evidence[best], categories[0].description if categories else ""

    def beyond(self, finer: Key, keys: list[Key]) -> list[Evidence]:
        """The evidence for each key when the neighbours are sought outside each image's group of `finer`."""
        codes = finer.codes[self.rows]
        neighbours = self.search.nearest_outside(np.where(codes < 0, -1 - np.arange(len(codes)), codes))
        return [self.weigh(key, neighbours=neighbours, outside=codes) for key in keys]

    def weigh(
        self,
        key: Key,
        given: Key | None = None,
        neighbours: np.ndarray | None = None,
        outside: np.ndarray | None = None,
    ) -> Evidence:
        """Chance is how often any other image with the neighbour's label, and its value of `given`, shares the key."""
        neighbours = self.neighbours if neighbours is None else neighbours
        codes, strata = key.codes[self.rows], self.all_ranks[self.rows]
        if given:
            strata = pd.factorize(strata * (len(given.sizes) + 1) + given.codes[self.rows] + 1)[0]
        is_asked = (neighbours >= 0) & (codes[self.queries] >= 0)
        queries, neighbours = self.queries[is_asked], neighbours[is_asked]

        def count_in_stratum(sets: np.ndarray) -> np.ndarray:
            cells = (sets + 1) * (strata.max() + 1)
            wanted = cells[queries] + strata[neighbours]
            return pd.Series(cells + strata).value_counts(sort=False).reindex(wanted, fill_value=0).to_numpy()

        passed_over = strata[queries] == strata[neighbours]
        if outside is not None:
            passed_over = np.where(outside[queries] < 0, passed_over, count_in_stratum(outside))
        others = np.bincount(strata)[strata[neighbours]] - passed_over
        hits = (codes[queries] == codes[neighbours]).sum()
        expected = ((count_in_stratum(codes) - passed_over).clip(min=0) / others.clip(min=1)).sum()
        # Two images are often each other's neighbour, so the Poisson tail counts every hit as half.
        p_value = gammainc(hits / 2, expected / 2) if hits > 3 else 1.0
        return Evidence(float(hits / len(self.queries)), float(expected / len(self.queries)), float(p_value))


def _lies_above(key: Key, finer: Key) -> bool:
    return _MOST_SITES < len(key.sizes) < len(finer.sizes) and not key.is_doubtful and finer.determines(key.codes)


def _has_words_for_values(key: Key) -> bool:
    return all(re.fullmatch(r"\D*[^\W\d]{4}\D*", value) for value in key.values[:-1])


def _is_kind_of_label(key: Key, ranks: np.ndarray) -> bool:
    """Whether the key repeats the label, or only divides each label into a few named kinds, as a diagnosis does."""
    kinds = len(key.sizes) / len(np.unique(ranks))
    return (kinds <= 1 or (kinds <= _MOST_KINDS and _has_words_for_values(key))) and key.determines(ranks)


def _says_subject(key: Key, ranks: np.ndarray) -> bool:
    """A column named `lesion` or `animal` may hold kinds, and one named `visit_id` may count from 1 for everyone."""
    if not key.certainty or len(key.sizes) < 2:
        return False
    if len(key.sizes) < FEWEST_SUBJECTS and (key.certainty == 1 or _has_words_for_values(key)):
        return False
    return key.certainty > 2 or not _is_kind_of_label(key, ranks)


def _is_precaution(key: Key, ranks: np.ndarray) -> bool:
    """Tiny groups that tend to share their label, or that names divide evenly, as they do left and right eyes."""
    sizes = key.sizes
    if key.is_category or key.is_doubtful or key.unqualified or sizes.max() > _LARGEST_PRECAUTION:
        return False
    cells = pd.Series((key.codes * (ranks.max() + 1) + ranks)[key.codes >= 0]).value_counts().to_numpy()
    pairs, agreeing = ((counts * (counts - 1) / 2).sum() for counts in (sizes, cells))
    expected = pairs * ((np.bincount(ranks) / len(ranks)) ** 2).sum()
    is_even = np.bincount(sizes, sizes)[2:].max() >= 0.8 * len(ranks) and not key.is_column
    if is_even and agreeing >= 0.7 * expected and sizes.max() <= 4:
        return True
    return sizes[sizes > 1].sum() >= 0.1 * len(ranks) and agreeing > expected + 4 * np.sqrt(
        expected * (1 - expected / pairs)
    )
