"""Listing the keys that might name a subject: every column, every folder level, and every piece of a name."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from coral_lightning.data.read.listing import has_image_extension
from coral_lightning.data.read.names import is_placeholder, split_mentioned
from coral_lightning.data.read.source import group_key

FEWEST_SUBJECTS = 6  # a key with fewer values is taken for a category, such as a site or a view

# What a name says about its key, from the surest subject to the least sure.
_SUBJECT_WORDS = (
    "patient|subject|person|participant|individual|donor|animal|mrn|pid",
    "lesion|video|case|specimen|slide",
)
_ID = "(?:id|no|nr|num|number|name|code|key|uid|ref)"
_ID_COLUMNS = [*(rf"(\w+ )?({words}) ?{_ID}?" for words in _SUBJECT_WORDS), r".+ (id|uid|uuid)"]
_CATEGORY = (
    "site|centre|center|clinic|hospital|institution|camera|cam|scanner|device|source|dataset|shard|fold|split|"
    "diagnosis|dx|finding|condition|disease|class|label|category|type|subtype|kind|species|grade|stage|score|"
    "age|sex|gender|race|ethnicity|rater|reader|grader|annotator|view|side|frame|slice|modality"
)
# Names are cut at separators, and then also wherever letters meet digits.
_PIECES = (re.compile(r"[^\W_]+"), re.compile(r"[^\W\d_]+|\d+"))
_MOST_PIECES = 6  # counted from each end of a name


@dataclass(frozen=True, eq=False)
class Key:
    """One way to cut the images into groups."""

    description: str
    codes: np.ndarray  # a number for each image's value, or -1 where it has none
    value_of: Callable[[int], str]  # the value of an image, by the image's number
    is_column: bool = False
    certainty: int = 0  # how surely its name says that it is a subject; 0 if the name does not
    is_category: bool = False  # its name says that it is a site, a diagnosis or the like, or it has few values
    is_doubtful: bool = False  # it cuts a number in two, which is only sometimes a subject and a view
    unqualified: "Key | None" = None  # the key that this one counts anew in each folder

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of images with each value."""
        return np.bincount(self.codes[self.codes >= 0])

    @cached_property
    def values(self) -> np.ndarray:
        """The text of each code, followed by "" for the code -1."""
        codes, rows = np.unique(self.codes, return_index=True)
        return np.array([*map(self.value_of, rows[codes >= 0].tolist()), ""], dtype=object)

    def determines(self, codes: np.ndarray) -> bool:
        """Whether nearly all the images that share this key's value also share their entry of `codes`."""
        has_value = self.codes >= 0
        cells = pd.Series(self.codes[has_value] * (codes.max() + 2) + codes[has_value] + 1).value_counts()
        return cells.groupby(cells.index // (codes.max() + 2)).max().sum() >= 0.98 * has_value.sum()


def key_of(description: str, values: Sequence[str] | np.ndarray, **facts: object) -> Key:
    """A key from each image's value as text. An empty value is no value."""
    texts = np.array(values, dtype=object)
    return Key(description, _codes(texts, texts != ""), texts.__getitem__, **facts)  # type: ignore[arg-type]


def is_id_column(name: str) -> bool:
    """Whether a column's name says that it identifies subjects.

    >>> [is_id_column(name) for name in ("PatientID", "lesion_id", "user id", "site_id", "weight")]
    [True, True, True, False, False]
    """
    return _certainty(name) > 0


def column_keys(columns: Mapping[str, np.ndarray], patients: np.ndarray) -> Iterator[Key]:
    """The DICOM patient, from the digests in `patients`, and each column that is not a measurement."""
    if patients.any():
        names = [f"patient-{patient % 2**64:x}" if patient else "" for patient in patients.tolist()]
        yield key_of("the DICOM patient id", names, is_column=True, certainty=len(_ID_COLUMNS) + 1)
    for name, cells in columns.items():
        codes, texts = pd.factorize(cells)
        values = pd.Series(list(map(group_key, texts)), dtype=object)
        if any(re.fullmatch(r"-?\d*[.,]\d+", value) for value in values):
            continue
        counts = np.bincount(codes)
        # Exports write 0 or -1 for a subject that is not known.
        is_stand_in = values.isin(["0", "-1"]) & (counts > 4 * np.sort(np.r_[len(codes), counts])[:-1][-2:][0])
        values = values.mask(is_stand_in | values.map(is_placeholder), "")
        is_category = bool(re.search(rf"\b({_CATEGORY})\b", _words(name))) or _variety(counts) < FEWEST_SUBJECTS
        facts = {"is_column": True, "certainty": _certainty(name), "is_category": is_category}
        yield key_of(f"the column {name!r}", values.to_numpy(object)[codes], **facts)


def path_keys(paths: np.ndarray, ranks: np.ndarray) -> Iterator[Key]:
    """The keys in folder and file names. Whatever spells the label or the split is left out."""
    parts = [path.lower().split("/") for path in paths]
    folders = np.array(["/".join(part[:-1]) for part in parts], dtype=object)
    depths = {len(part) - 1 for part in parts}
    # A level is counted from the root and, where the depth varies, also from the file.
    for level in [*range(max(depths)), *(range(-2, -2 - max(depths), -1) if len(depths) > 1 else ())]:
        names = [part[level] if -len(part) <= level < len(part) - 1 else "" for part in parts]
        if not all(split_mentioned(name) for name in set(names)):
            above = np.array(["/".join(part[:level]) for part in parts], dtype=object)
            yield from _name_keys(names, "folder names", above, ranks)
    stems = [part[-1].rpartition(".")[0] if has_image_extension(part[-1]) else part[-1] for part in parts]
    yield from _name_keys(stems, "file names", folders, ranks)
    for digits in (1, 2, 3):
        starts = [stem[:-digits] if stem[-digits - 1 :].isdigit() else "" for stem in stems]
        # A running number ends in every digit, while views are numbered anew for each subject.
        if len({stem[-digits:] for stem in stems}) <= 0.6 * min(10**digits, len(stems) / 2):
            yield key_of(f"the file names without their last {digits} digit(s)", starts, is_doubtful=True)


def _name_keys(names: list[str], where: str, folders: np.ndarray, ranks: np.ndarray) -> Iterator[Key]:
    """Single pieces, beginnings, ends and middles. Each distinct name is cut once."""
    images, distinct = pd.factorize(np.array(names, dtype=object))
    folder_codes = pd.factorize(folders)[0]
    for pattern in _PIECES:
        pieces = _Pieces(distinct, pattern, images, ranks)
        for start, stop in pieces.spans():
            key = pieces.key(start, stop, where)
            yield key
            if 1 < len(key.sizes) < FEWEST_SUBJECTS and folder_codes.any() and pieces.are_numbered(key):
                yield _counted_in_each_folder(key, folders, folder_codes)


def _counted_in_each_folder(key: Key, folders: np.ndarray, folder_codes: np.ndarray) -> Key:
    """Subjects that are numbered from 1 in each folder look like a category until the folder is taken with them."""
    codes = _codes(folder_codes * FEWEST_SUBJECTS + key.codes, key.codes >= 0)
    description = f"{key.description}, counted anew in each folder"
    qualified = Key(description, codes, lambda image: f"{folders[image]}/{key.value_of(image)}", unqualified=key)
    return replace(qualified, is_category=len(qualified.sizes) < FEWEST_SUBJECTS)


class _Pieces:
    """The pieces of each distinct name, as a matrix of random numbers, so that any span of them is quick to compare."""

    def __init__(self, names: np.ndarray, pattern: re.Pattern[str], images: np.ndarray, ranks: np.ndarray) -> None:
        self.names, self.pattern, self.images = names, pattern, images
        pieces = list(map(pattern.findall, names))
        self.lengths = np.array(list(map(len, pieces)))
        self.codes = pd.factorize(np.array([*chain.from_iterable(pieces), ""], dtype=object))[0]
        self.offsets = self.lengths.cumsum() - self.lengths
        self.weights = np.random.default_rng(0).integers(2**62, size=self.lengths.max() + 1)
        self.longest = min(int(self.lengths.max()), _MOST_PIECES)
        self._variety = np.zeros(len(self.codes), np.int64)  # how many values the piece in each position takes
        for place in range(int(self.lengths.max())):
            at = self.offsets[self.lengths > place] + place
            self._variety[at] = _variety(np.bincount(pd.factorize(self.codes[at])[0]))
            if place < _MOST_PIECES and len(at) == len(names) and 1 < self._variety[at[0]] <= ranks.max() + 1:
                key = Key("", pd.factorize(self.codes[at])[0][images], str)
                if key.determines(ranks) and Key("", ranks, str).determines(key.codes):  # the label itself
                    self.codes[at], self._variety[at] = -1, 1

    def spans(self) -> list[tuple[int, int | None]]:
        """As the bounds of slices. Those from the end are needed only where the names differ in length."""
        places, is_ragged = range(self.longest), self.lengths.min() < self.lengths.max() or self.longest == _MOST_PIECES
        spans: list[tuple[int, int | None]] = [(place, place + 1) for place in places]
        spans += [(-place - 1, -place or None) for place in places if is_ragged]
        spans += [(start, stop + 1) for start in (0, 1) for stop in places if stop > start]
        spans += [(start, stop) for start in (0, 1, 2, -2, -3) for stop in (None, -1, -2) if self.longest > 1]
        return spans

    def key(self, start: int, stop: int | None, where: str) -> Key:
        first, last = (
            (bound + self.lengths * (bound < 0)).clip(0, self.lengths)
            for bound in (start, len(self.weights) if stop is None else stop)
        )
        hashes, variety = np.zeros((2, len(self.names)), np.int64)
        for step in range(max(0, (last - first).max())):
            is_inside = first + step < last
            at = (self.offsets + first + step)[is_inside]
            hashes[is_inside] += (self.codes[at] + 1) * self.weights[step]
            variety[is_inside] = np.maximum(variety[is_inside], self._variety[at])

        def value_of(image: int) -> str:
            name = self.names[self.images[image]]
            matches = list(self.pattern.finditer(name))[start:stop]
            return name[matches[0].start() : matches[-1].end()] if matches else ""

        codes = _codes(hashes[self.images], hashes[self.images] != 0)
        sizes = np.bincount(codes + 1)[1:]
        if len(sizes) and sizes.max() > max(len(codes) / 4, 5 * np.median(sizes)):  # such as IMG among real names
            codes = _codes(codes, (codes >= 0) & (codes != sizes.argmax()))
        example = int((codes == np.bincount(codes + 1, codes >= 0).argmax() - 1).argmax())  # from the largest group
        value, name = value_of(example), self.names[self.images[example]]
        description = f"{where} such as {name!r}" if value == name else f"the part {value!r} of {where} like {name!r}"
        key = Key(description, codes, value_of)
        samples = [value_of(image) for image in np.flatnonzero(codes >= 0)[:: 1 + len(codes) // 20].tolist()]

        def all_are(words: str) -> bool:
            return bool(samples) and all(
                re.fullmatch(rf"({words})[\W_]?{_ID}?[\W_]?[a-z]?\d+", text) for text in samples
            )

        certainty = next((len(_ID_COLUMNS) - tier for tier, words in enumerate(_SUBJECT_WORDS) if all_are(words)), 0)
        # Several pieces with few values each, such as a site and a view, are a category however they combine.
        is_category = min(
            np.median(variety[hashes != 0].tolist() or 0), _variety(key.sizes)
        ) < FEWEST_SUBJECTS or all_are(_CATEGORY)
        return replace(key, certainty=certainty, is_category=bool(is_category))

    @staticmethod
    def are_numbered(key: Key) -> bool:
        return all(re.search(r"\d", value) and not re.match(_CATEGORY, value) for value in key.values[:-1])


def _variety(sizes: np.ndarray) -> int:
    """How many values it takes to cover nearly all the images. A few odd names then make no difference."""
    return int(np.searchsorted(np.sort(sizes)[::-1].cumsum(), 0.97 * sizes.sum())) + 1


def _codes(values: np.ndarray, has_value: np.ndarray) -> np.ndarray:
    codes = np.full(len(values), -1)
    codes[has_value] = pd.factorize(values[has_value])[0]
    return codes


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


def _certainty(column: str) -> int:
    words = _words(column)
    if re.search(rf"\b({_CATEGORY}) {_ID}$", words):
        return 0
    return next((len(_ID_COLUMNS) - tier for tier, name in enumerate(_ID_COLUMNS) if re.fullmatch(name, words)), 0)
