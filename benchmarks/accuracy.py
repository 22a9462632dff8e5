"""Each recipe and head on the paper's UTKFace split, over three seeds. Meant for a GPU; run it again to continue."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import (
    command,
    measure,
    median_and_range,
    print_hardware,
    print_table,
    train,
    use_fresh_cache,
)
from coral_lightning.runs.directory import RunDirectory

RESNET, CONVNEXT = "resnet34.tv_in1k", "convnext_tiny.fb_in22k"
SEEDS = (0, 1, 2)
# Name: keys, and the pretrained weights that it needs.
RECIPES = {
    "default": ([], RESNET),
    "scratch-6-epochs-cold-cache": (["experiment=scratch", "trainer.max_epochs=6", "augment=light"], None),
    "accurate": (["experiment=accurate"], CONVNEXT),
    "scratch": (["experiment=scratch"], None),
    "paper": (["experiment=paper"], None),
    "or_cnn": (["head=or_cnn"], RESNET),
    "cross_entropy": (["head=cross_entropy"], RESNET),
    "corn": (["head=corn"], RESNET),
}
FIRST = list(RECIPES)[:2]
MIRRORED = ("default", "scratch")
ENSEMBLE = ("default", "accurate")


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--root", type=Path, required=True, help="the UTKFace images")
    parser.add_argument("--splits", type=Path, required=True, help="the paper's split files")
    parser.add_argument(
        "--weights", type=Path, help=f"for use with no network: holds {RESNET}.safetensors and {CONVNEXT}.safetensors"
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/accuracy"))
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("keys", nargs="*", help="further overrides for every run")
    options = parser.parse_args()
    for path in (options.root, options.splits, *(weights_file(name, options) for name in options.only)):
        if path and not path.exists():
            parser.error(f"there is no {path}")
    return options


def weights_file(recipe: str, options: argparse.Namespace) -> Path | None:
    name = RECIPES[recipe][1]
    return options.weights / f"{name}.safetensors" if name and options.weights else None


def finish_run(recipe: str, seed: int, options: argparse.Namespace, work: Path) -> Path:
    """A run made in one go also leaves its time in seconds.txt."""
    run = options.output / recipe / str(seed)
    if RunDirectory(run).is_taken:
        measure(command("train", f"resume={run}"))
        return run
    keys = ["dataset=utkface", f"dataset.root={options.root}", f"dataset.splits={options.splits}", f"seed={seed}"]
    if weights := weights_file(recipe, options):
        keys.append(f"backbone.pretrained={weights}")
    if "cold" in recipe:
        use_fresh_cache(work)
    measured, _ = train(run, *keys, *RECIPES[recipe][0], *options.keys)
    (run / "seconds.txt").write_text(str(measured.seconds))
    return run


def score_mirrored(models: list[Path], output: Path) -> Path:
    """Its validation figures are still those without the mirror."""
    measure(command("evaluate", f"model={[str(model) for model in models]}", "flip=true", f"output={output}"))
    return output


def scores(folders: list[Path]) -> list[str]:
    rows = []
    for folder in folders:
        metrics = RunDirectory(folder).read_metrics()
        val, test = metrics["val"], metrics["test"]
        rows.append((val["mae"], test["mae"], test["least_cost_decoding"]["mae"], test["inconsistencies"]))
    return [
        f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")
        for values in zip(*rows, strict=True)
    ]


def run(options: argparse.Namespace, recipes: Sequence[str], seeds: Sequence[int] = SEEDS) -> None:
    rows, runs = [], {}
    with tempfile.TemporaryDirectory() as folder:
        use_fresh_cache(Path(folder))
        for recipe in recipes:
            runs[recipe] = [finish_run(recipe, seed, options, Path(folder)) for seed in seeds]
            times = [float(file.read_text()) for file in (options.output / recipe).glob("*/seconds.txt")]
            rows.append([recipe, *scores(runs[recipe]), median_and_range(times) if times else "-"])
            print(*rows[-1], sep=" | ", flush=True)
            if recipe in MIRRORED:
                folders = [
                    score_mirrored([member], member.with_name(f"{member.name}-mirrored")) for member in runs[recipe]
                ]
                rows.append([f"{recipe}, flip=true", "-", *scores(folders)[1:], "-"])
        if set(ENSEMBLE) <= set(runs):
            members = [member for recipe in ENSEMBLE for member in runs[recipe]]
            ensemble = score_mirrored(members, options.output / "ensemble")
            rows.append([f"ensemble of {' and '.join(ENSEMBLE)}, flip=true", "-", *scores([ensemble])[1:], "-"])
    header = ["Recipe", "Validation MAE", "Test MAE", "With least-cost decoding", "Inconsistencies", "Whole process, s"]
    print_table(header, rows)


def main() -> None:
    options = parse_options(__doc__)
    print_hardware()
    run(options, options.only)


if __name__ == "__main__":
    main()
