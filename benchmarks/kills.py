"""Kill runs at random moments, resume them, and compare their ends with a run that was never stopped."""

import argparse
import random
import signal
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import torch

from benchmarks.measuring import command, print_table, train, use_fresh_cache


def ending(run: Path) -> tuple[str, list[bytes]]:
    weights = torch.load(run / "last.ckpt", weights_only=True)["state_dict"]
    return (run / "predictions.csv").read_text(), [tensor.numpy().tobytes() for tensor in weights.values()]


def trial(work: Path, devices: int, kills: int, chance: random.Random) -> list[object]:
    keys = [
        "experiment=smoke",
        "trainer.accelerator=cpu",
        f"trainer.devices={devices}",
        "trainer.max_epochs=40",
        "optimizer.average=0.9",
    ]
    use_fresh_cache(work)
    whole, metrics = train(work / "whole", *keys)
    # Imports take much of a short run and nothing is written then, so most kills aim later.
    working = metrics["training"]["seconds"]
    tally: Counter[str] = Counter()
    while tally["kills"] < kills:
        run = work / f"run{tally['runs']}"
        use_fresh_cache(work)
        while not (run / "metrics.json").exists():
            resumes = (run / "config.yaml").exists()
            arguments = [f"resume={run}"] if resumes else [*keys, f"hydra.run.dir={run}"]
            process = psutil.Popen(command("train", *arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            moment = max(0, whole.seconds - working + working * chance.uniform(-0.25, 0.6))
            try:
                tally["failures"] += process.wait(moment if tally["kills"] < kills else None) != 0
            except psutil.TimeoutExpired:
                ranks = process.children(recursive=True)
                chance.choice([process, *ranks]).send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
                process.wait(30)
                alive = psutil.wait_procs(ranks, 5)[1]
                tally["orphans"] += sum(rank.status() != psutil.STATUS_ZOMBIE for rank in alive)
                tally.update(kills=1, early=not (run / "last.ckpt").exists())
            if tally["failures"]:
                raise SystemExit(f"{run} failed by itself.")
        tally.update(runs=1, identical=ending(run) == ending(work / "whole"))
    return [devices, *(tally[key] for key in ("kills", "early", "runs", "identical", "orphans"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=12, help="for each number of devices")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    rows = []
    for devices in options.devices:
        with tempfile.TemporaryDirectory() as work:
            rows.append(trial(Path(work), devices, options.kills, random.Random(devices)))
    print_table(["Devices", "Kills", "Before the first checkpoint", "Runs", "Ended bit-identical", "Orphans"], rows)


if __name__ == "__main__":
    main()
