"""Bringing checkpoints of earlier format versions up to the current one."""

from typing import Any

from coral_lightning.ordinal.scale import Scale

_FINGERPRINTS = {"list of images": "paths", "content of the images": "pixels"}
# Models of formats 1 and 2 keep getting the pixels that they were trained on.
EARLIER_PREPROCESSING = {"colour_profiles": False, "full_bit_depth": False, "dicom_as_displayed": False}


def from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held the description, the provenance, the validation outputs and the history in one `card`."""
    import torch  # ONNX files are migrated without it

    card = content.pop("card")
    validation, history = card["validation"], card["history"]
    last = history[-1] if history else {"epoch": 0, "val_mae": None}
    provenance = {name: card[name] for name in ("dataset", "training_counts", "training_images")}
    provenance |= {name: card[name] for name in ("test_images", "test_paths")}
    provenance["fingerprints"] = {_FINGERPRINTS.get(name, name): value for name, value in card["fingerprints"].items()}
    if validation:
        provenance["validation_images"] = validation["images"]
        values = torch.tensor(Scale(tuple(card["scale"])).values)[validation["ranks"]]
        validation = {"logits": validation["logits"], "values": values}
    if "optimizer_states" in content:
        _give_the_head_its_own_group(content)
    return content | {
        "format_version": 2,
        "spec": {name: card[name] for name in ("architecture", "scale", "preprocessing", "decoding", "framing")}
        | {"cost": card["cost"].tolist() if card["cost_name"] == "file" else card["cost_name"]},
        "provenance": provenance,
        "validation": validation,
        "familiarity": None,
        "selection": {"refitted": card["refitted"], "epoch": last["epoch"], "val_mae": last["val_mae"]},
        "history": history,
    }


def _give_the_head_its_own_group(content: dict[str, Any]) -> None:
    """The head's one matrix was the last of the first parameter group."""
    groups = content["optimizer_states"][0]["param_groups"]
    groups.insert(1, groups[0] | {"params": [groups[0]["params"].pop()]})
    for name in ("base_lrs", "_last_lr", "lr_lambdas"):
        values = content["lr_schedulers"][0][name]
        values.insert(1, values[0])
