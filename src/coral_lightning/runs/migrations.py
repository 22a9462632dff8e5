"""Bringing what earlier releases stored up to the current format. No other code knows of them. Imports no torch."""

import math
from collections.abc import Callable
from typing import Any

from coral_lightning.errors import UserError

FORMAT_VERSION = 3
_FINGERPRINTS = {"list of images": "paths", "content of the images": "pixels"}
# Models of versions 1 and 2 keep getting the pixels that they were trained on.
EARLIER_PREPROCESSING = {"colour_profiles": False, "full_bit_depth": False, "dicom_as_displayed": False}
_NAME_DIGESTS = ("training_groups", "validation_groups", "test_paths")


def migrate_checkpoint(content: dict[str, Any], file: object) -> dict[str, Any]:
    """The content of a checkpoint of any known version, in the current format."""
    for step in (_checkpoint_from_1, _checkpoint_from_2)[_version(content, file) - 1 :]:
        content = step(content)
    return content


def migrate_onnx_description(content: dict[str, Any], file: object) -> dict[str, Any]:
    """The description inside an exported file, in the current format. The first to have one was version 2."""
    if _version(content, file) == FORMAT_VERSION:
        return content
    import numpy as np

    scores = content["calibration"]
    return content | {
        "validation_maes": [None],
        "specs": list(map(_spec_from_2, content["specs"])),
        "provenances": list(map(_provenance_from_2, content["provenances"])),
        "intervals": [scores and scores | {"subjects": np.arange(len(scores["scores"]))}],
    }


def migrate_config(config: dict[str, Any], read_splits: Callable[[], list[dict[str, str]]]) -> dict[str, Any]:
    """The config.yaml of a run that has split its data. Earlier versions did not store all the choices they made."""
    if not config["batch_size"]:
        images = sum(row["split"] == "train" for row in read_splits())
        config["batch_size"] = 2 ** int(math.log2(min(max(images / 32, 16), 256)))
    config["optimizer"]["average"] = config["optimizer"].get("average") or 0.0
    return config


def _version(content: dict[str, Any], file: object) -> int:
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{file} has format version {version}, but this release reads versions up to {FORMAT_VERSION}. "
            "Upgrade coral-lightning."
        )
    return int(str(version))


def _checkpoint_from_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held the description, the provenance, the validation outputs and the history in one `card`."""
    import torch

    from coral_lightning.ordinal.scale import Scale

    card = content.pop("card")
    validation, history = card["validation"], card["history"]
    last = history[-1] if history else {"epoch": 0, "val_mae": None}
    kept = ("dataset", "training_counts", "training_images", "test_images", "test_paths")
    provenance = {name: card[name] for name in kept}
    provenance["fingerprints"] = {_FINGERPRINTS.get(name, name): value for name, value in card["fingerprints"].items()}
    if validation:
        provenance["validation_images"] = validation["images"]
        values = torch.tensor(Scale(tuple(card["scale"])).values)[validation["ranks"]]
        validation = {"logits": validation["logits"], "values": values}
    if "optimizer_states" in content:  # the head's one matrix was the last of the first parameter group
        groups = content["optimizer_states"][0]["param_groups"]
        groups.insert(1, groups[0] | {"params": [groups[0]["params"].pop()]})
        for name in ("base_lrs", "_last_lr", "lr_lambdas"):
            content["lr_schedulers"][0][name].insert(1, content["lr_schedulers"][0][name][0])
    return content | {
        "spec": {name: card[name] for name in ("architecture", "scale", "preprocessing", "decoding", "framing")}
        | {"cost": card["cost"].tolist() if card["cost_name"] == "file" else card["cost_name"]},
        "provenance": provenance,
        "validation": validation,
        "familiarity": None,
        "selection": {"refitted": card["refitted"], "epoch": last["epoch"], "val_mae": last["val_mae"]},
        "history": history,
    }


def _checkpoint_from_2(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had one target, square images, and no subjects in its validation outputs."""
    import torch

    validation = content.pop("validation")
    if validation:
        validation["subjects"] = torch.arange(len(validation["values"]))
    target = {"validation": validation, "refitted": content["selection"].pop("refitted"), "site_intervals": None}
    calibration = {"targets": [target], "left_out": False, "unfamiliar": content.pop("familiarity")}
    parts = {"spec": _spec_from_2(content["spec"]), "provenance": _provenance_from_2(content["provenance"])}
    return content | parts | {"format_version": 3, "calibration": calibration}


def _spec_from_2(spec: dict[str, Any]) -> dict[str, Any]:
    network, steps = spec["architecture"], spec["preprocessing"]
    target = {"name": "", "ranks": spec["scale"], "adjustment": None, "operating_point": None}
    return {
        "backbone": {"name": network["backbone"], "stages": network.get("stages"), "normalize": network["normalize"]}
        | {"pooling": "last"},
        "preprocessing": EARLIER_PREPROCESSING | steps | {"size": [steps["size"]] * 2, "stored": [steps["stored"]] * 2},
        "targets": [target | {"cost": spec["cost"], "decoding": spec["decoding"]}],
        "head": {"name": network["head"], "ordered": network["ordered"]},
        "combine": None,
        "unfamiliar_limit": 1.0,
        "framing": spec["framing"],
    }


def _provenance_from_2(provenance: dict[str, Any]) -> dict[str, Any]:
    """Its digests of names were made without a secret, which can be applied to them now."""
    import numpy as np

    from coral_lightning.system.digests import secret_digests, secret_id

    names = {name: secret_digests(np.asarray(provenance.get(name, []))) for name in _NAME_DIGESTS}
    counts = provenance.pop("training_counts", None)
    return provenance | names | {"key_id": secret_id(), "rank_counts": [counts] if counts else []}
