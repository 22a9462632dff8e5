"""Each recipe and head on the paper's UTKFace split, over three seeds. Meant for a GPU; run it again to continue.

With no network, put resnet34.tv_in1k.safetensors and convnext_tiny.fb_in22k.safetensors in --weights.
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.measuring import command, measure, print_hardware, print_table, use_fresh_cache

RESNET, CONVNEXT = "resnet34.tv_in1k", "convnext_tiny.fb_in22k"
SEEDS = (0, 1, 2)
# Name: keys, and the pretrained weights that it needs.
RECIPES = {
    "scratch-10-epochs-cold-cache": (["experiment=scratch", "trainer.max_epochs=10"], None),
    "default": ([], RESNET),
    "or_cnn": (["head=or_cnn"], RESNET),
    "cross_entropy": (["head=cross_entropy"], RESNET),
    "corn": (["head=corn"], RESNET),
    "scratch": (["experiment=scratch"], None),
    "accurate": (["experiment=accurate"], CONVNEXT),
    "paper": (["experiment=paper"], None),
}


def scores(folder: Path, side: str) -> float:
    return json.loads((folder / "metrics.json").read_text())[side]["mae"]


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="the UTKFace images")
    parser.add_argument("--splits", required=True, help="the paper's split files")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--output", type=Path, default=Path("outputs/accuracy"))
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("keys", nargs="*", help="further overrides for every run")
    options = parser.parse_args()
    print_hardware()
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.only:
        keys, weights = RECIPES[name]
        keys = [
            "dataset=utkface",
            f"dataset.root={options.root}",
            f"dataset.splits={options.splits}",
            *keys,
            *options.keys,
        ]
        if weights and options.weights:
            keys.append(f"backbone.pretrained={options.weights / weights}.safetensors")
        runs, times = [options.output / name / str(seed) for seed in SEEDS], []
        for seed, run in zip(SEEDS, runs, strict=True):
            if "cold" in name:
                use_fresh_cache(options.output)
            if run.exists():
                measure(command("train", f"resume={run}"))
            else:
                times.append(measure(command("train", *keys, f"seed={seed}", f"hydra.run.dir={run}")).seconds)
        errors = [spread([scores(run, side) for run in runs]) for side in ("val", "test")]
        rows.append([name, *errors, f"{statistics.median(times):.0f}" if times else "-"])

    if {"default", "accurate"} <= set(options.only):
        members = ",".join(str(options.output / name / str(seed)) for name in ("default", "accurate") for seed in SEEDS)
        ensemble = options.output / "ensemble"
        measure(command("evaluate", f"model=[{members}]", f"output={ensemble}"))
        rows.append(
            ["ensemble of default and accurate", *(f"{scores(ensemble, side):.3f}" for side in ("val", "test")), "-"]
        )
    print_table(["Recipe", "Validation MAE", "Test MAE", "Whole process, s"], rows)


if __name__ == "__main__":
    main()
