"""The process that trains. `train` starts it, and Lightning starts it again for each further device.

It knows nothing of Hydra's command line, so a sweep is not repeated by every process.
"""

import json
import os
import signal
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

from coral_lightning.errors import UserError, explain, first_line
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system.startup import collect_garbage_rarely

JOB_VARIABLE = "CORAL_JOB"
REFUSED = 2  # exit status of a run that needs more than a restart


def main() -> None:
    collect_garbage_rarely()
    job = json.loads(os.environ[JOB_VARIABLE])
    if not job["is_planned"] and "LOCAL_RANK" not in os.environ and sys.platform == "linux":
        _decode_while_importing(job["config"])
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    run = RunDirectory(Path(job["directory"]))

    sys.path += [folder for folder in job["modules"] if folder not in sys.path]  # where the plugins are

    try:
        import torch
        from pytorch_lightning.callbacks import LambdaCallback

        from coral_lightning.training.job import run_job
    except ModuleNotFoundError as error:
        _stop(run, explain(error))

    # Lightning's handler exits with status 0, or hangs under DDP. Every write is atomic, so dying is safe.
    die_on_sigterm = LambdaCallback(on_train_start=lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        run_job(job["config"], job["is_planned"], run, job["started"], [die_on_sigterm])
    except (UserError, OSError, ModuleNotFoundError) as error:
        _stop(run, explain(error))
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error):
            raise
        _stop(run, f"Lost contact with another process: {first_line(error)}", status=1)


def _decode_while_importing(config: dict[str, Any]) -> None:
    """Importing torch takes one core for seconds, so another process starts on the images meanwhile."""
    from coral_lightning.configuration.stored import settings_from
    from coral_lightning.training.setup import decode_ahead

    # Python warns of a fork beside threads. The only ones so far are numpy's, which are made to survive it.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            decode_ahead(settings_from(config))
        finally:
            os._exit(0)  # the run itself meets any error again, and reports it
    threading.Thread(target=os.waitpid, args=(child, 0), daemon=True).start()  # or it would stay as a zombie


def _stop(run: RunDirectory, message: str, status: int = REFUSED) -> None:
    """Leave the message for the launcher to print, once for all processes."""
    try:
        run.write_error(message)
    except UserError:  # the trouble may be that nothing can be written
        print(f"Error: {message}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit would wait for the other processes


def _die_with_launcher() -> None:
    """Standard input is a pipe that closes when the launcher dies, even by SIGKILL."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
