"""The time of each command and Python call, on one image and on many, small and large."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
from pydicom.data import get_testdata_file

from benchmarks.measuring import command, generate_images, measure, print_hardware, print_table, use_fresh_cache
from benchmarks.shipping import large_images
from coral_lightning import load

MANY = 20_000


def dicom_files(folder: Path, count: int) -> Path:
    """Uncompressed, of 2,048 x 2,048 pixels at 16 bits, as an X-ray is."""
    folder.mkdir()
    scan = pydicom.dcmread(get_testdata_file("MR_small.dcm"))
    scan.PixelData, scan.Rows, scan.Columns = (
        np.kron(scan.pixel_array, np.ones((32, 32), np.int16)).tobytes(),
        2048,
        2048,
    )
    for number in range(count):
        scan.save_as(folder / f"{number}.dcm")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run whose images are still in place")
    run, rows = parser.parse_args().run, []
    print_hardware()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        use_fresh_cache(work)

        def timed(title: str, name: str, *keys: object) -> None:
            rows.append([title, f"{measure(command(name, *keys)).seconds:.1f}"])
            print(*rows[-1], flush=True)

        small = generate_images(work / "small", MANY, side=28)
        large = large_images(work, 48) | {"2,048 px DICOM files": dicom_files(work / "dicom", 48)}
        one, tiny = next(small.iterdir()), ["dataset=folder", f"dataset.root={small}", "dataset.pattern={label}_0_0_*"]
        for precision in ("fp32", "int8"):
            timed(
                f"`export precision={precision}`",
                "export",
                f"model={run}",
                f"precision={precision}",
                f"output={work / precision}.onnx",
            )
        models = {"checkpoint": run, "ONNX": work / "fp32.onnx", "INT8": work / "int8.onnx"}
        for kind, model in models.items():
            timed(f"`predict`, one image, {kind}", "predict", f"model={model}", f"input={one}")
        timed(f"`predict`, {MANY:,} images of 28 px, INT8", "predict", f"model={models['INT8']}", f"input={small}")
        for kind, folder in large.items():
            timed(f"`predict`, 48 {kind}, INT8", "predict", f"model={models['INT8']}", f"input={folder}")
        timed(f"`check`, {MANY:,} images of 28 px", "check", *tiny, f"output={work / 'checked'}")
        timed("`evaluate`, own test split", "evaluate", f"model={run}", f"output={work / 'scores'}")
        timed("`evaluate stress=true`", "evaluate", f"model={run}", "stress=true", f"output={work / 'scores'}")
        timed(
            "`compare`, ONNX and INT8",
            "compare",
            f"models=[{models['ONNX']},{models['INT8']}]",
            f"output={work / 'compared'}",
        )
        print_table(["Command", "Seconds"], rows)

        rows, frames = [], np.random.default_rng(0).integers(256, size=(300, 240, 320, 3), dtype=np.uint8)
        for kind, model in models.items():
            predictor, rates = load(model), []
            predictor.predict(frames[:32])
            for images in (list(frames), iter(frames)):
                started = time.perf_counter()
                rates.append(f"{len(list(predictor.stream(images))) / (time.perf_counter() - started):.0f}")
            rows.append([kind, *rates])
        print_table(["`stream`, frames/s", "A list", "A camera"], rows)


if __name__ == "__main__":
    main()
