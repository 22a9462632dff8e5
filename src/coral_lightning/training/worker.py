"""The process that trains. `train` starts it, and Lightning starts it again for each further rank.

It knows nothing of Hydra's command line, so a sweep is not repeated by every rank.
"""

import json
import logging
import os
import signal
import sys
import threading
import warnings
from pathlib import Path

from coral_lightning.errors import UserError, explain
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.startup import collect_garbage_rarely

JOB_VARIABLE = "CORAL_JOB"
REFUSED = 2  # exit status of a run that needs more than a restart


def main() -> None:
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    collect_garbage_rarely()
    job = json.loads(os.environ[JOB_VARIABLE])
    run = RunDirectory(Path(job["directory"]))

    import torch
    from omegaconf import OmegaConf

    from coral_lightning.settings import TrainSettings
    from coral_lightning.training.job import run_job

    _quieten_libraries()
    settings = OmegaConf.to_object(OmegaConf.merge(TrainSettings, job["config"]))
    assert isinstance(settings, TrainSettings)
    try:
        run_job(settings, run)
    except (UserError, OSError) as error:
        _stop(run, explain(error))
    except torch.OutOfMemoryError:
        _stop(run, "The GPU ran out of memory. Start again with a lower batch_size or image_size.")
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error):
            raise
        _stop(run, f"Lost contact with another rank: {str(error).splitlines()[0][:200]}", status=1)


def _stop(run: RunDirectory, message: str, status: int = REFUSED) -> None:
    """Leave the message for the launcher to print, once for all ranks."""
    try:
        run.write_error(message)
    except UserError:  # the trouble may be that nothing can be written
        print(f"Error: {message}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit would wait for the other ranks


def _die_with_launcher() -> None:
    """Standard input is a pipe that closes when the launcher dies, even by SIGKILL."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def _quieten_libraries() -> None:
    for name in ("pytorch_lightning", "lightning_fabric", "huggingface_hub", "timm"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric|huggingface_hub")
    warnings.filterwarnings("ignore", category=FutureWarning)


if __name__ == "__main__":
    main()
