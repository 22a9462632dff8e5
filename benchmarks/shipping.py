"""Speed and size of predict from checkpoints, ONNX and INT8, beside release 0.2.0."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import command, measure, previous_release, print_hardware, print_table
from coral_lightning.runs.checkpoint import load_model
from coral_lightning.runs.directory import RunDirectory


def large_images(work: Path, count: int) -> dict[str, Path]:
    """Blotches under some noise, so that they compress about as photos and X-rays do."""
    random = np.random.default_rng(0)
    kinds = {"12-megapixel JPEGs": ("jpg", (4000, 3000), 255), "2,000 px 16-bit PNGs": ("png", (2000, 2000), 65535)}
    for suffix, size, white in kinds.values():
        smooth = np.asarray(Image.fromarray(random.random((30, 40), np.float32)).resize(size, Image.BILINEAR))
        shape = (*smooth.shape, 3 if white == 255 else 1)
        values = (white * (smooth[..., None] + random.normal(0, 0.01, shape)).clip(0, 1)).squeeze()
        (work / suffix).mkdir()
        Image.fromarray(values.astype(np.min_scalar_type(white))).save(work / suffix / f"0.{suffix}", quality=90)
        for number in range(1, count):
            (work / suffix / f"{number}.{suffix}").hardlink_to(work / suffix / f"0.{suffix}")
    return {name: work / suffix for name, (suffix, *_) in kinds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path, help="a run of release 0.2.0")
    parser.add_argument("fast", type=Path, help="a run of experiment=fast on the same data")
    options = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        root, photos = Path(load_model(options.released).provenance.dataset["root"]), work / "photos"
        photos.mkdir()
        labels = {}
        for number, row in enumerate(
            row for row in RunDirectory(options.released).read_splits() if row["split"] == "test"
        ):
            (link := photos / f"{number}{Path(row['path']).suffix}").symlink_to(root / row["path"])
            labels[str(link)] = float(row["label"])

        models = {"0.2.0": options.released}
        for run, title in ((options.released, "The same model"), (options.fast, "`experiment=fast`")):
            for precision in ("fp32", "int8"):
                models[f"{title}, ONNX {precision}"] = file = work / f"{len(models)}.onnx"
                exported = measure(command("export", f"model={run}", f"output={file}", f"precision={precision}"))
                print(f"{exported.seconds:.0f} s: {exported.output.splitlines()[-1]}", flush=True)
        models["`experiment=fast`, checkpoint"] = options.fast

        def seconds(title: str, place: Path) -> float:
            arguments = command("predict", f"model={models[title]}", f"input={place}", f"output={work / 'out.csv'}")
            return measure(arguments, env=previous_release(work) if title == "0.2.0" else None).seconds

        rows, starts = [], {}
        for title, model in models.items():
            starts[title] = statistics.median(seconds(title, next(photos.iterdir())) for _ in range(3))
            whole = seconds(title, photos)
            cells = [line.split(",") for line in (work / "out.csv").read_text().splitlines()[1:]]
            mae = np.mean([abs(float(prediction) - labels[path]) for path, prediction, *_ in cells])
            size = (model / "best.ckpt" if model.is_dir() else model).stat().st_size / 1e6
            rate = (len(labels) - 1) / (whole - starts[title])
            rows.append([title, f"{starts[title]:.2f}", f"{whole:.1f}", f"{rate:,.0f}", f"{mae:.3f}", f"{size:.1f}"])
        print_table(["Model", "One image, s", f"{len(labels):,} images, s", "images/s", "Test MAE", "MB"], rows)
        compared, count = ["0.2.0", "`experiment=fast`, ONNX int8"], 96
        rows = [
            [name, *(f"{(count - 1) / (seconds(title, folder) - starts[title]):.1f}" for title in compared)]
            for name, folder in large_images(work, count).items()
        ]
        print_table(["images/s", *compared], rows)


if __name__ == "__main__":
    main()
