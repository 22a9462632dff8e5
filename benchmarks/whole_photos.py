"""Do a face model's test images score the same when pasted on a larger canvas at random size, place and tilt?"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from coral_lightning import load


def paste_on_canvas(face: Image.Image, random: np.random.Generator) -> Image.Image:
    side = int(random.integers(120, 320))
    tile = face.convert("RGBA").resize((side, side), Image.Resampling.BICUBIC)
    tile = tile.rotate(random.uniform(-20, 20), Image.Resampling.BICUBIC, expand=True)
    canvas = Image.new("RGB", (640, 480), tuple(random.integers(256, size=3).tolist()))
    canvas.paste(tile, (int(random.integers(640 - tile.width)), int(random.integers(480 - tile.height))), tile)
    return canvas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, default=500)
    options = parser.parse_args()
    predictor, random = load(options.run), np.random.default_rng(0)
    root = Path(predictor.description.provenances[0].dataset["root"])
    plain = pd.read_csv(options.run / "predictions.csv").sample(options.images, random_state=0)
    with tempfile.TemporaryDirectory() as folder:
        plain["photo"] = [f"{folder}/{number}.jpg" for number in range(len(plain))]
        for path, photo in zip(plain["path"], plain["photo"], strict=True):
            paste_on_canvas(Image.open(root / path), random).save(photo, quality=92)
        found = predictor.predict(plain["photo"], faces=True)
    single = found[found["error"] == ""].drop_duplicates("path", keep=False)
    both = plain.merge(single, left_on="photo", right_on="path", suffixes=("_plain", "_pasted"))
    print(f"{len(both)} of {len(plain)} photos gave exactly one face; {(found['error'] != '').sum()} gave none.")
    for kind in ("plain", "pasted"):
        print(f"MAE, {kind}: {(both[f'prediction_{kind}'] - both['label']).abs().mean():.3f}")


if __name__ == "__main__":
    main()
