"""The application behind `serve`. With an ONNX file it imports no torch."""

import asyncio
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, Form, UploadFile
from fastapi.responses import JSONResponse, Response
from PIL import Image

from coral_lightning.data.images.encoding import image_uri
from coral_lightning.errors import UserError
from coral_lightning.inference.inputs import Inputs, Loaded, load_inputs, stacked_crops
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.rows import Answers, Layout
from coral_lightning.ordinal.predictions import column_name, first_places, probability_columns
from coral_lightning.system.files import print_csv
from coral_lightning.system.parallel import usable_cores, whole_chunks
from coral_lightning.web.server import create_app

MOST_BYTES = 256_000_000
_PICTURE_SIZE = 256


@dataclass(eq=False)
class _Job:
    """The images of one request. Those of a case follow each other."""

    images: list[Loaded]
    cases: list[int] | None
    layout: Layout
    rows: list[dict[str, Any]] | None = None


class _Grader:
    """Runs the model on one thread. The requests that come in meanwhile go through it together."""

    def __init__(self, predictor: Predictor, level: float) -> None:
        self.predictor, self.cutoffs = predictor, predictor.cutoffs(level)
        self._decoders, self._model = ThreadPoolExecutor(usable_cores()), ThreadPoolExecutor(1)
        self._waiting: list[_Job] = []
        self._turn = asyncio.Lock()

    async def grade(
        self, files: list[UploadFile], cases: list[str] | None, probabilities: bool, pictures: bool
    ) -> list[dict[str, Any]]:
        loop, firsts = asyncio.get_running_loop(), first_places(np.array(cases)) if cases else np.arange(len(files))
        order = np.argsort(firsts, kind="stable")
        images = await asyncio.gather(
            *(loop.run_in_executor(self._decoders, self._load, files[place]) for place in order)
        )
        inputs = Inputs((), {"case": [cases[place] for place in order]} if cases else {})
        images = [image._replace(position=place) for place, image in enumerate(images)]
        job = _Job(
            images,
            firsts[order].tolist() if cases else None,
            Layout(self.predictor.description, inputs, probabilities, False),
        )
        self._waiting.append(job)
        async with self._turn:
            if job.rows is None:
                jobs, self._waiting = self._waiting if job in self._waiting else [job, *self._waiting], []
                await loop.run_in_executor(self._model, self._run, jobs)
        assert job.rows is not None
        if pictures:
            await loop.run_in_executor(self._model, self._add_pictures, job.rows, images, firsts[order])
        return job.rows

    def _load(self, file: UploadFile) -> Loaded:
        (image,) = load_inputs([file.file.read()], self.predictor.preprocessings, None, one_by_one=True)
        return image._replace(name=file.filename or "")

    def _run(self, jobs: list[_Job]) -> None:
        rows: dict[_Job, list[dict[str, Any]]] = {job: [] for job in jobs}
        # A case is named by its request too, so that the images of two requests never mix.
        items = [
            (job, image, (number, job.cases[image.position] if job.cases else image.position))
            for number, job in enumerate(jobs)
            for image in job.images
        ]
        for batch in whole_chunks(items, self.predictor.backend.batch_size, lambda item: item[2]):
            names = [f"{case}" if job.cases else None for job, _, case in batch]
            answers, done = self.predictor.answer([image for _, image, _ in batch], self.cutoffs, names), 0
            for job, row in zip({case: job for job, _, case in batch}.values(), answers.rows, strict=True):
                own = [] if row.error else [part[np.array([done])] for part in answers.predictions]
                rows[job] += map(dict, job.layout.rows(Answers([row], [], own)))
                done += not row.error
        for job in jobs:
            job.rows = rows[job]

    def _add_pictures(self, rows: list[dict[str, Any]], images: Sequence[Loaded], cases: np.ndarray) -> None:
        """Each row gets its image as the model sees it and, from a checkpoint, a heat map for each target."""
        for row, case in zip(rows, np.unique(cases), strict=True):
            if row["error"]:
                continue
            own = [images[place] for place in np.flatnonzero(cases == case).tolist()]
            names = [row.get(column_name(target, "deciding_image")) for target in self.predictor.scales]
            shown = [next((image for image in own if image.name == name), own[0]) for name in names]
            picture = image_uri(Image.fromarray(shown[0].crops[0]), _PICTURE_SIZE)
            row["pictures"] = {"image": picture, "heatmaps": self._heatmaps(shown)}

    def _heatmaps(self, images: list[Loaded]) -> dict[str, str]:
        """`images` has one for each target."""
        if not hasattr(self.predictor.backend, "models"):
            return {}
        from coral_lightning.inference.heatmaps import draw_heatmaps

        try:
            maps = [
                draw_heatmaps(self.predictor, stacked_crops([image]), target)[0] for target, image in enumerate(images)
            ]
        except UserError:  # a backbone that keeps no locations
            return {}
        return {
            name: image_uri(picture, _PICTURE_SIZE) for name, picture in zip(self.predictor.scales, maps, strict=True)
        }


def serving_app(predictor: Predictor, level: float) -> FastAPI:
    """The page, and the endpoints that its OpenAPI description at /openapi.json lists."""
    app, grader, description = (
        create_app("serve.html", "coral_lightning serve"),
        _Grader(predictor, level),
        predictor.description,
    )

    @app.get("/model")
    async def describe() -> dict[str, Any]:
        """What the model predicts, and what it cannot tell."""
        targets = [
            {
                "name": target.name,
                "ranks": target.scale.ranks,
                "columns": probability_columns(target.scale)[: len(target.scale)],
                "at_least": point and target.scale.ranks[point.at_least],
            }
            for target in description.targets
            for point in [target.operating_point]
        ]
        notes = predictor.problems(level)
        notes += ["It expects images that are cut out as its training images were."] * any(
            description.provenances[0].dataset.get(key) for key in ("faces", "box_columns")
        )
        return {
            "targets": targets,
            "level": level,
            "combine": description.specs[0].combine,
            "notes": notes,
            "most_bytes": MOST_BYTES,
        }

    @app.post(
        "/predict", response_model=None, responses={200: {"description": "A list of the rows that `predict` gives."}}
    )
    async def predict(
        files: list[UploadFile],
        cases: Annotated[list[str] | None, Form()] = None,
        probabilities: bool = False,
        pictures: bool = False,
    ) -> Response:
        """Grade up to 1,000 images. A file that cannot be read gets a row whose `error` says why.

        `cases` names the case of each file, for a model that grades cases. `probabilities` adds those of each rank.
        `pictures` adds the image as the model sees it, and heat maps if the model is a checkpoint.
        """
        predictor.require_fit_for_cases(bool(cases))
        if cases and len(cases) != len(files):
            raise UserError(f"cases needs one name for each of the {len(files):,} files, but it has {len(cases):,}.")
        if not all(name.strip() for name in cases or ()):
            raise UserError("Some files have an empty name in cases. Give each its case, or a new name if it is alone.")
        return JSONResponse(await grader.grade(files, cases, probabilities, pictures))

    @app.post("/table", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
    def as_table(rows: list[dict[str, str | bool | int | float | None]]) -> Response:
        """Turn rows into the CSV that `predict` writes, in which no cell can run as a formula."""
        columns, text = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
        print_csv(text, columns, ([row.get(name) for name in columns] for row in rows))
        return Response(text.getvalue().encode(errors="backslashreplace"), media_type="text/csv; charset=utf-8")

    return app
