"""One folder per label, with or without train, val and test above."""

from pathlib import Path

import pandas as pd

from coral_lightning.data.listing import walk_images
from coral_lightning.data.sources.source import SPLIT_NAMES, Source
from coral_lightning.errors import UserError, listing
from coral_lightning.settings import DatasetSettings


def read_folder(settings: DatasetSettings) -> Source:
    root = Path(str(settings.root))
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Set dataset.root to the folder that holds one folder per label.")
    paths = list(walk_images(root))
    if not paths:
        raise UserError(f"There are no images under {root}. Check dataset.root.")
    tops = {path.partition("/")[0] for path in paths if "/" in path}
    others = sorted(top for top in tops if top.strip().lower() not in SPLIT_NAMES)
    is_split = len(others) < len(tops)
    if is_split and others:
        raise UserError(f"{root} mixes split folders with other folders. Move these in or out:\n{listing(others)}")
    depth = int(is_split)
    if loose := [path for path in paths if path.count("/") <= depth]:
        raise UserError(
            f"These images under {root} are in no label's folder. Move them, or list them with dataset=table:\n"
            + listing(loose, most=10)
        )
    parts = [path.split("/", depth + 1) for path in paths]
    table = pd.DataFrame({"path": paths, "label": [part[depth].strip() for part in parts]})
    if is_split:
        table["split"] = [SPLIT_NAMES[part[0].strip().lower()] for part in parts]
    return Source(root, table)
