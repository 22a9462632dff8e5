import shlex
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from helpers import noise_image
from safetensors.torch import save_file

from coral_lightning import errors
from coral_lightning.__main__ import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short_and_has_examples(cli, name):
    text = cli(name, "--help").out
    assert f"coral-lightning {name} " in text and len(text.splitlines()) < 25


def test_commands_start_without_torch():
    imports = "; ".join(f"import coral_lightning.{name}" for name in COMMANDS)
    code = f"{imports}; import sys; print({{'torch', 'pandas', 'numpy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "dataset=NAME"),
        ("train experiment=smoke sed=1", "Did you mean seed?"),
        ("train experiment=smoke max_epochs=1", "Did you mean trainer.max_epochs?"),
        ("train dataset=utk", "Choose one of: afad"),
        ("train experiment=smoke seed=one", "could not be converted to Integer"),
        ("train experiment=smoke seed=0,1", "--multirun"),
        ("train dataset=folder dataset.root=nowhere", "Set dataset.root"),
        ("train dataset=table", "dataset.file"),
        ("train dataset=folder dataset.group_column=x", "does not read dataset.group_column"),
        ("train dataset=utkface dataset.count=5", "does not read dataset.count"),
        ("evaluate model=m output=o dataset=folder dataset.file=x.csv", "does not read dataset.file"),
        ("train experiment=smoke trainer.accelerator=mps", "trainer.accelerator=cpu"),
        ("train experiment=smoke head.name=mine", "plugins=[module]"),
        ("train experiment=smoke plugins=[nowhere]", "cannot be imported"),
        ("train experiment=smoke +callbacks.a._target_=os.getcwd", "pytorch_lightning Callback"),
        (f"train experiment=smoke trainer.accelerator=gpu trainer.devices={torch.cuda.device_count() + 1}", "GPU(s)"),
        ("train experiment=smoke trainer.precision=bf16-true", "bf16-mixed"),
        ("train experiment=smoke batch_size=1", "at least 2"),
        ("train experiment=smoke task_weights=[1,2]", "9 positive numbers"),
        ("train experiment=smoke head=cross_entropy task_weights=paper", "no tasks"),
        ("train experiment=smoke backbone=timm", "backbone.name"),
        ("train experiment=smoke backbone=timm backbone.name=resnet35", "no model"),
        ("train experiment=smoke backbone.pretrained=gone.pt", "existing weights file"),
        ("train experiment=smoke trainer.val_check_interval=0.5", "Drop trainer.val_check_interval"),
        ("predict model=m input=2024_01_15", "no images at 2024_01_15"),
        ("train resume=nowhere", "not a run directory"),
        ("predict input=x", "predict needs model="),
        ("predict model=m input=nothing/*.png", "no images"),
        ("predict model=m input=x output=photo.jpg", "ends in .csv"),
        ("export model=gone output=m.onnx", "no model at"),
        ("report runs=.", "no runs"),
        ("fit", "no command 'fit'"),
    ],
)
def test_mistakes_get_a_remedy(cli, arguments, message):
    outcome = cli(*arguments.split())
    assert message in outcome.error and "Error executing job" not in outcome.err, outcome


def test_no_network_names_the_ways_out_and_downloaded_weights_need_none(cli, monkeypatch, tmp_path):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    keys = ["train", "experiment=smoke", "backbone=timm", "backbone.name=test_resnet", "trainer.max_steps=1"]
    assert "backbone.pretrained=false" in cli(*keys).error
    for part in ("refs", "snapshots/abc"):
        (tmp_path / "models--timm--test_resnet.r160_in1k" / part).mkdir(parents=True)
    (cached := tmp_path / "models--timm--test_resnet.r160_in1k/refs/main").write_text("abc")
    save_file(timm.create_model("test_resnet").state_dict(), cached.parents[1] / "snapshots/abc/model.safetensors")
    assert not cli(*keys).error


def test_a_missing_extra_names_the_install_command(cli, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    assert "pip install 'coral-lightning[export]'" in cli("export", "model=m", "output=m.onnx").error
    assert "coral-lightning[wandb]" in cli("train", "experiment=smoke", "logger=wandb").error


def test_the_printed_resume_command_works_from_any_folder_name(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "Smith, J" / "it's (2)")
    error = cli("train", "experiment=smoke", f"hydra.run.dir={run}").error
    assert "already finished" in cli("train", shlex.split(error.splitlines()[-1])[-1]).out


def test_synthetic_images_are_never_drawn_among_a_users(cli, tmp_path):
    mine = noise_image(tmp_path / "photos/1/a.png", 0)
    assert "dataset=folder" in cli("train", "experiment=smoke", "dataset.root=photos").error
    assert list((tmp_path / "photos").rglob("*.*")) == [mine]


def test_a_requeued_slurm_job_continues_its_run(cli, trained, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    keys = ["train", "experiment=smoke", "dataset.count=500", "trainer.max_epochs=3", f"hydra.run.dir={trained}"]
    assert "already finished" in cli(*keys).out
    assert "already holds a run" in cli(*keys, "seed=1").error
