"""Runs each page's `bash` and `python` blocks in order. `console` blocks need real data or other machines."""

import re
import shlex
import shutil

import pandas as pd
import pytest
from helpers import ROOT, graded_folder, metrics_of, noise_image

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = ["backbone=tiny", "image_size=24", "trainer.max_steps=2"]


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def write_table(file, paths, **columns):
    cells = {name: list(map(cell, range(len(paths)))) for name, cell in columns.items()}
    pd.DataFrame({"path": paths} | cells).to_csv(file, index=False)


@pytest.fixture
def users_files(tmp_path):
    files = sorted(graded_folder(tmp_path / "photos", ["none", "mild", "severe"]).glob("*/*"))
    shutil.copytree(tmp_path / "photos/mild", tmp_path / "new-photos")
    rows = [f"{file},{1 + number % 3},{number // 2}" for number, file in enumerate(files)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    (tmp_path / "labels-by-site.csv").write_text("\n".join(["path,label,site", *rows]))
    write_table(tmp_path / "readers.csv", files, ann=lambda n: n % 3, bob=lambda n: n % 2, cy=lambda n: n % 4 or "")
    write_table(tmp_path / "knees.csv", files, kl=lambda n: n % 3, pain=lambda n: ["no", "some", "much", ""][n % 4])
    write_table(tmp_path / "exams.csv", files, exam=lambda n: n // 2, label=lambda n: n // 2 % 3)
    for seed, name in enumerate(["study", "site-b", "site-b-later"], 1):
        images = sorted(graded_folder(tmp_path / "clinics" / name, range(4), 16, seed).glob("*/*"))
        write_table(tmp_path / f"{name}.csv", images, label=lambda n: n // 16)
    for number in range(30):
        noise_image(tmp_path / f"data/utkface/{21 + number % 3}_0_0_{number}.jpg", number)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "bash|python")], ids=lambda page: page.name)
def test_examples_run(page, cli, users_files):
    for language, code in blocks(page, "bash|python"):
        if language == "python":
            exec(code, {"__name__": "example"})
            continue
        for line in code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "coral-lightning"
            assert not cli(*arguments, *(QUICK if arguments[0] == "train" else [])).error, line


def test_a_users_config_folder_adds_an_experiment_and_a_dataset(cli, users_files, tmp_path):
    texts = [text for _, text in blocks(ROOT / "docs/configuration.md", "yaml")]
    for name, text in zip(["experiment/quick.yaml", "dataset/leaves.yaml"], texts, strict=True):
        (tmp_path / "my-conf" / name).parent.mkdir(parents=True)
        (tmp_path / "my-conf" / name).write_text(text)
    keys = ["experiment=quick", "dataset=leaves", "backbone=tiny", "hydra.run.dir=run"]
    assert not cli("train", "--config-dir", "my-conf", *keys).error
    metrics = metrics_of(tmp_path / "run")
    assert metrics["training"]["epochs"] == 3 and metrics["test"]["ranks"] == ["none", "mild", "severe"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http|\?)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
