"""What the names of files and folders say: a split, or the fields of `dataset.pattern` and `dataset.regex`."""

import re
from functools import lru_cache

from coral_lightning.errors import UserError

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
_FILLERS = "sets?|data|dataset|split|images?|imgs?|files|photos|pics"
_SPLIT_WORD = "|".join(_SPLIT_WORDS)
_SPLIT_NAME = re.compile(rf"(?:\w[.)] ?|\d+[ _-]|(?:{_FILLERS})[ _-]?)?({_SPLIT_WORD})[ _-]?(?:{_FILLERS})?")
_PLACEHOLDER = re.compile(r"unknown|anon|anonym\D*|missing|none|null|nan|n/?a|[-?]*")
_FIELDS = ("label", "group", "split")


@lru_cache(maxsize=4096)
def split_named(name: str) -> str:
    """The split that a folder or a cell stands for, or "".

    >>> [split_named(name) for name in ("Training_set", "b. Testing Set", "valid", "extra_test")]
    ['train', 'test', 'val', '']
    """
    match = _SPLIT_NAME.fullmatch(name.strip().lower())
    return _SPLIT_WORDS[match[1]] if match else ""


def split_mentioned(name: str) -> str:
    """The one split that a longer name speaks of, or "".

    >>> [split_mentioned(name) for name in ("trainLabels", "fairface_label_val", "train_test")]
    ['train', 'val', '']
    """
    splits = {split_named(word) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)} - {""}
    return splits.pop() if len(splits) == 1 else ""


def is_placeholder(name: str) -> bool:
    """Whether an id says only that the subject is not known."""
    return bool(_PLACEHOLDER.fullmatch(name.strip().lower()))


def split_of_path(path: str) -> str:
    """The split of the innermost folder that is named like one, or ""."""
    return next(filter(None, map(split_named, path.split("/")[-2::-1])), "")


def compile_regex(regex: str) -> re.Pattern[str]:
    """Compile `dataset.regex`. It names at least one of the groups `label`, `group` and `split`, and no other."""
    try:
        compiled = re.compile(re.sub(r"\(\?<(?=\w)", "(?P<", regex))  # other languages leave out the P
    except re.error as error:
        raise UserError(f"dataset.regex={regex} is not a regular expression: {error}.") from error
    if not compiled.groupindex or not set(compiled.groupindex) <= set(_FIELDS):
        raise UserError(f"dataset.regex={regex} must name label, group or split, as in (?P<label>[0-9]+), and no more.")
    return compiled


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `dataset.pattern`. A `*` takes as much text as it can, and so does a group that a field follows.

    >>> compile_pattern("{group}/Stage {label}/*").search("photos/7/stage 2/a.png").groupdict()
    {'group': '7', 'label': '2'}
    >>> compile_pattern("*_{label}.*").search("IMG_07_2.5.png")["label"]
    '2.5'
    >>> compile_pattern("{group}_{label}.*").search("P_1_0.png")["group"]
    'P_1'
    """
    parts = re.split(r"(\{[^{}]*\}|\*+|\?)", pattern.replace("\\", "/").removeprefix("./"))
    fields = [part[1:-1] for part in parts[1::2] if part.startswith("{")]
    if not fields or len(set(fields)) < len(fields) or not set(fields) <= set(_FIELDS):
        raise UserError(f"dataset.pattern={pattern} must hold {{label}}, {{group}} or {{split}}, each at most once.")
    tokens = parts[1::2]
    for place, (token, following) in enumerate(zip(tokens, [*tokens[1:], ""], strict=True)):
        text = "[^/]+" if token == "{group}" and following.startswith("{") else "[^/]+?"
        if token == "{label}":
            text = rf"-?\d*\.\d+|{text}"  # a decimal point is part of the label, not the start of the extension
        parts[2 * place + 1] = {"*": "[^/]*", "?": "[^/]"}.get(token[0], f"(?P<{token[1:-1]}>{text})")
    parts[::2] = map(re.escape, parts[::2])
    return re.compile(rf"(?:^|/){''.join(parts)}\Z", re.IGNORECASE)
