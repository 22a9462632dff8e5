"""Where a model's data lies. Checkpoints get shared, so these paths are kept in the user's own state folder."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from coral_lightning.data.provenance import LOCATION_KEYS, Provenance
from coral_lightning.errors import UserError
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system.digests import digest
from coral_lightning.system.files import replacing
from coral_lightning.system.folders import state_folder


def remember_location(provenance: Provenance) -> None:
    """Record the paths of a model's data, if the state folder can be written."""
    with suppress(UserError), replacing(_record(provenance), private=True) as file:
        file.write_text(json.dumps({key: provenance.dataset[key] for key in LOCATION_KEYS}))


def with_location(provenance: Provenance, model_file: Path) -> Provenance:
    """Fill in the paths of the data, from the run directory that holds the model or else from this user's record."""
    found = {}
    with suppress(OSError, ValueError):
        found = json.loads(_record(provenance).read_text())
    with suppress(UserError, OSError):
        stored = RunDirectory(model_file.parent).read_config()["dataset"]
        if model_file.suffix == ".ckpt" and any(stored[key] and stored[key] != found.get(key) for key in LOCATION_KEYS):
            found = {key: stored[key] for key in LOCATION_KEYS}
    return replace(provenance, dataset=provenance.dataset | found) if provenance.fingerprints else provenance


def _record(provenance: Provenance) -> Path:
    name = digest(repr(sorted(provenance.fingerprints.items())).encode())
    return state_folder() / "locations" / f"{name % 2**64:016x}.json"
