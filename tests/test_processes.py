"""The real commands, as separate processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import ROOT, command, config_of, metrics_of, noise_image, rows_of, run_process, same_weights

SMOKE = ["experiment=smoke", "trainer.accelerator=cpu"]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start(run, *keys):
    """A run that has saved its first epoch, and its ranks."""
    arguments = command("train", *SMOKE, f"hydra.run.dir={run}", *keys)
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: (run / "last.ckpt").exists() or process.poll() is not None)
    return process, process.children(recursive=True)


@pytest.mark.slow
def test_a_default_run_is_quiet_and_a_refused_one_frees_its_directory(tmp_path):
    refused = run_process("train", "dataset=folder", "hydra.run.dir=run", cwd=tmp_path)
    assert refused.returncode and refused.stderr.startswith("Error: There is no folder")
    result = run_process("train", *SMOKE, "hydra.run.dir=run", cwd=tmp_path)
    assert result.returncode == 0 and f"Results: {tmp_path / 'run'}" in result.stdout
    assert {line.split()[0] for line in result.stderr.splitlines()} == {
        "Scale:",
        "Images:",
        "Subjects",
        "Training",
        "Expect",
        "Epoch",
    }


@pytest.mark.slow
def test_a_ddp_sweep_survives_a_failed_job_and_counts_each_image_once(tmp_path):
    shutil.copy(ROOT / "tests/example_plugin.py", tmp_path)
    keys = ["trainer.devices=2", "dataset.count=315", "batch_size=5,16", "hydra.sweep.dir=runs"]
    keys += ["plugins=[example_plugin]", "head=two_layers"]
    result = run_process("train", *SMOKE, *keys, "-m", cwd=tmp_path)
    assert result.returncode and "multiple of 2" in result.stderr and "Traceback" not in result.stderr
    assert {path.name for path in tmp_path.glob("*/*")} == {"0", "1", "multirun.yaml"}
    run = tmp_path / "runs/1"
    metrics = metrics_of(run)
    assert config_of(run)["batch_size"] == 16 and metrics["training"]["hardware"].startswith("2 x CPU")
    assert (
        metrics["test"]["n"]
        == len({row["path"] for row in rows_of(run / "predictions.csv")})
        == metrics["data"]["images"]["test"]
    )
    assert (
        metrics["val"]["n"]
        == metrics["data"]["images"]["val"]
        == len(torch.load(run / "last.ckpt")["calibration"]["targets"][0]["validation"]["values"])
    )
    predict = ["predict", f"model={run}", f"input={noise_image(tmp_path / 'a.png', 0)}"]
    assert "plugins=[module]" in run_process(*predict, cwd=tmp_path).stderr
    assert run_process(*predict, "plugins=[example_plugin]", cwd=tmp_path).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number"),
    [("launcher", signal.SIGTERM), ("launcher", signal.SIGINT), ("all", signal.SIGTERM), ("rank 1", signal.SIGKILL)],
)
def test_a_signal_stops_every_rank(tmp_path, victim, number):
    process, ranks = start(tmp_path / "run", "trainer.devices=2", "trainer.max_epochs=5000")
    assert len(ranks) == 2
    for target in {"launcher": [process], "all": [*ranks, process], "rank 1": ranks[1:]}[victim]:
        target.send_signal(number)
    _, errors = process.communicate(timeout=30)
    assert process.returncode > 0 and f"resume={tmp_path / 'run'}" in errors and "Traceback" not in errors
    wait_for(lambda: all(map(is_gone, ranks)), 10)


def kill_and_resume(run, *keys):
    process, ranks = start(run, *keys)
    process.kill()
    process.communicate(timeout=30)
    wait_for(lambda: all(map(is_gone, ranks)), 10)
    assert not (run / "metrics.json").exists()
    result = run_process("train", f"resume={run}", env=os.environ | {"TORCH_LOGS": "graph_code"})
    assert result.returncode == 0, result.stderr
    assert ("TRACED GRAPH" in result.stderr) == ("acceleration=compile" in keys)
    return run


@pytest.mark.slow
def test_two_devices_resume_exactly_after_sigkill_and_match_one(tmp_path, train):
    keys = ["trainer.max_epochs=10", "optimizer.average=0.9", "batch_size=32"]
    assert run_process("train", *SMOKE, *keys, "trainer.devices=2", "hydra.run.dir=whole", cwd=tmp_path).returncode == 0
    whole, cut = tmp_path / "whole", kill_and_resume(tmp_path / "cut", *keys, "trainer.devices=2")
    assert same_weights(whole, cut) and rows_of(whole / "predictions.csv") == rows_of(cut / "predictions.csv")
    one, two = (metrics_of(run)["test"]["mae"] for run in (train(*keys), whole))
    assert two == pytest.approx(one, abs=0.15)


@pytest.mark.slow
def test_compiling_keeps_the_losses_on_two_devices_with_a_resume_and_a_short_last_batch(tmp_path):
    keys = ["trainer.max_epochs=10", "trainer.devices=2", "batch_size=32", "fill_last_batch=false"]
    assert run_process("train", *SMOKE, *keys, "hydra.run.dir=plain", cwd=tmp_path).returncode == 0
    runs = tmp_path / "plain", kill_and_resume(tmp_path / "compiled", *keys, "acceleration=compile")
    plain, compiled = ([epoch["train_loss"] for epoch in metrics_of(run)["training"]["history"]] for run in runs)
    assert compiled == pytest.approx(plain, rel=0.02)


@pytest.mark.slow
def test_two_torchrun_nodes_on_loopback_share_one_directory(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={rank}", "-m", "coral_lightning.train", *SMOKE], cwd=tmp_path, env=environment
        )
        for rank in (0, 1)
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    (run,) = tmp_path.glob("outputs/*/*")
    assert metrics_of(run)["training"]["hardware"].startswith("2 x CPU") and metrics_of(run)["test"]["n"] == 60


@pytest.mark.slow
def test_a_submitit_sweep(tmp_path):
    keys = ["hydra/launcher=submitit_local", "seed=0,1", "hydra.sweep.dir=runs"]
    result = run_process("train", "-m", *SMOKE, *keys, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [
        (config_of(tmp_path / f"runs/{job}")["seed"], metrics_of(tmp_path / f"runs/{job}")["test"]["n"])
        for job in (0, 1)
    ] == [(0, 60), (1, 60)]
