"""The speed of `label` and `serve`, and the actions that a simulated person needs to label a folder."""

import argparse
import http.client
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pandas as pd
import psutil

from benchmarks.measuring import command, generate_images, measure, print_hardware, print_table, use_fresh_cache

CLIENTS, REQUESTS = 16, 3000

# What a person would write: one request, one image, one run.
PLAIN_SERVER = """
import io, sys, numpy as np, onnxruntime, uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image
session, app = onnxruntime.InferenceSession(sys.argv[1]), FastAPI()
_, height, width, _ = session.get_inputs()[0].shape
@app.get("/health")
def health():
    return {}
@app.post("/predict")
def predict(files: list[UploadFile]):
    images = [Image.open(io.BytesIO(file.file.read())).convert("RGB").resize((width, height), 2) for file in files]
    return session.run(["prediction"], {"pixels": np.stack(images)})[0].tolist()
uvicorn.run(app, port=int(sys.argv[2].partition("=")[2]), log_level="warning")
"""


@contextmanager
def started(arguments: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process, float]]:
    """Yields a client, the process, and the time at which it was started."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
        start = time.perf_counter()
        with subprocess.Popen([*arguments, f"port={port}"], stdout=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with suppress(httpx.ConnectError):
                        client.get("health")
                        break
                    time.sleep(0.02)
                yield client, psutil.Process(process.pid), start
            finally:
                process.terminate()


def label(folder: Path, truth: dict[str, int], work: Path, most: int) -> list[object]:
    """The person takes no time, but waits for each refit, as someone who needs seconds for a screenful would."""
    use_fresh_cache(work)
    ranks, keys, refits, actions = sorted(set(truth.values())), [], [], 0
    with started(command("label", f"input={folder}", f"ranks={ranks}", f"output={work / folder.name}.csv")) as (
        client,
        _,
        start,
    ):
        client.get(f"image/{client.get('next').json()['images'][0]['id']}")
        first, suggested = time.perf_counter() - start, None
        while (task := client.get("next").json())["mode"] != "done" and actions < most:
            changes = [
                {"id": image["id"], "rank": ranks.index(truth[image["name"]]), "how": "blind"}
                for image in task["images"]
            ]
            if task["mode"] == "sheet":
                suggested = suggested or time.perf_counter() - start
                for change, image in zip(changes, task["images"], strict=True):
                    change["how"] = "accepted" if change["rank"] == image["suggestion"] else "corrected"
            steps = [[change] for change in changes if change["how"] != "accepted"]
            steps += [[change for change in changes if change["how"] == "accepted"]] * (task["mode"] == "sheet")
            for step in steps:
                pressed = time.perf_counter()
                client.post("labels", json=step)
                if step is steps[-1]:  # the worst case: a new task, and an image that was not fetched ahead
                    for image in client.get("next").json()["images"][:1]:
                        client.get(f"image/{image['id']}")
                keys.append(time.perf_counter() - pressed)
            actions += len(steps)
            while actions >= 24 and (state := client.get("state").json())["fitted_on"] < state["counts"]["labelled"]:
                time.sleep(0.1)
            refits += [time.perf_counter() - pressed] * bool(suggested)
        labelled = client.get("state").json()["counts"]["labelled"]
    times = [
        f"{1000 * statistics.median(keys):.0f} / {1000 * statistics.quantiles(keys, n=100)[-1]:.0f}",
        f"{statistics.median(refits):.1f} / {max(refits):.1f}",
    ]
    return [f"{len(truth):,}", f"{first:.1f}", f"{suggested:.0f}", *times, f"{labelled:,}", f"{actions:,}"]


def serve(model: Path, folder: Path) -> None:
    files = list(itertools.islice(itertools.cycle(sorted(folder.iterdir())), REQUESTS))
    one, many = (measure(command("predict", f"model={model}", f"input={place}")) for place in (files[0], folder))
    rate = (len(list(folder.iterdir())) - 1) / (many.seconds - one.seconds)
    requests = [httpx.Request("POST", "http://localhost/predict", files={"files": file.read_bytes()}) for file in files]
    rows = [["`predict`", f"{one.seconds:.1f}", f"{rate:.0f}", "100%", ""]]
    for name, arguments in {
        "`serve`": command("serve", f"model={model}"),
        "A plain FastAPI endpoint": [sys.executable, "-c", PLAIN_SERVER, str(model)],
    }.items():
        with started(arguments) as (client, process, start):
            ready, memory = time.perf_counter() - start, []

            def send(own: list[httpx.Request], port: int = client.base_url.port) -> None:
                connection = http.client.HTTPConnection("127.0.0.1", port)  # lighter than httpx, on shared cores
                for request in own:
                    connection.request("POST", "/predict", request.read(), dict(request.headers))
                    assert len(json.load(connection.getresponse())) == 1

            began = time.perf_counter()
            for half in (requests[: REQUESTS // 2], requests[REQUESTS // 2 :]):
                with ThreadPoolExecutor(CLIENTS) as pool:
                    list(pool.map(send, [half[place::CLIENTS] for place in range(CLIENTS)]))
                memory.append(f"{process.memory_info().rss / 1e6:.0f}")
            served = REQUESTS / (time.perf_counter() - began)
        rows.append([name, f"{ready:.1f}", f"{served:.0f}", f"{served / rate:.0%}", " and ".join(memory)])
    print_table([f"{CLIENTS} clients", "Ready, s", "images/s", "Of predict's rate", "MB, halfway and at the end"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--labels", type=Path, help="a table of paths and true labels, whose folder is labelled in full"
    )
    parser.add_argument("--images", type=int, help="how many generated images to start labelling")
    parser.add_argument("--serve", type=Path, nargs=2, metavar=("ONNX_FILE", "IMAGES"))
    options, rows = parser.parse_args(), []
    print_hardware()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        if options.labels:
            truth = pd.read_csv(options.labels).set_index("path")["label"].to_dict()
            rows.append(label(options.labels.parent, truth, work, most=len(truth) * 2))
        if options.images:
            folder = generate_images(work / "generated", options.images)
            rows.append(
                label(folder, {file.name: int(file.name[:2]) // 10 for file in folder.iterdir()}, work, most=300)
            )
    if rows:
        print_table(
            [
                "Images",
                "First image, s",
                "First suggestions, s",
                "After a key, ms: median / 99%",
                "Refit, s: median / longest",
                "Labels",
                "Actions",
            ],
            rows,
        )
    if options.serve:
        serve(*options.serve)


if __name__ == "__main__":
    main()
