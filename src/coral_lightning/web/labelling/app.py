"""The application behind `label`."""

from typing import Any, Literal

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse, Response

from coral_lightning.data.images.decoding import Rendering, decode
from coral_lightning.data.images.encoding import jpeg_of
from coral_lightning.errors import BadImage
from coral_lightning.web.labelling.work import Change, Labelling
from coral_lightning.web.server import create_app, printable

MOST_BYTES = 1_000_000
_SIDES = {"small": 480, "large": 1400, "full": 6000}
_DIGITS, _LETTERS = "1234567890", "abcdefghijklmnopqrtvwy"  # s, u, x and z are taken


def labelling_app(work: Labelling) -> FastAPI:
    """The page and its endpoints. An image is named by its id, so no other file can be asked for."""
    app, ranks = create_app("label.html", "coral_lightning label"), list(map(str, work.scale.ranks))
    keys = ranks if set(ranks) <= set(_DIGITS) else list(_DIGITS + _LETTERS)[: len(ranks)]

    @app.get("/state")
    def state() -> dict[str, Any]:
        """The grades, the progress, and what the model has to say."""
        learned = work.learned
        unreadable = [f"{path}: {reason}" for path, reason in list(learned.unreadable.items())[:3]]
        notes = [f"{len(learned.unreadable):,} files cannot be read, such as {'; '.join(unreadable)}"] * bool(
            unreadable
        )
        return {
            "grades": [
                {"name": name, "key": key, "examples": ids}
                for name, key, ids in zip(ranks, keys, work.examples(), strict=True)
            ],
            "counts": work.counts(),
            "table": printable(work.table.file.name),
            "command": printable(work.command),
            "status": printable(learned.status),
            "notes": list(map(printable, notes + learned.notes)),
            "fitted_on": learned.fitted_on,
            "has_suggestions": bool(learned.suggestions),
            "score": learned.score,
            "white_level": str(learned.white_level),
        }

    @app.get("/next")
    def next_task() -> JSONResponse:
        """The images to show next, and how: `single`, `sheet`, `review` or `done`."""
        return JSONResponse(work.next_task())

    @app.post("/labels")
    def record(changes: list[Change]) -> dict[str, list[str]]:
        """Answers once the labels are on disk. A rank is an index, -1 for "cannot be graded", or null for no label."""
        return {"conflicts": work.record(changes)}

    @app.post("/skip")
    def skip(ids: list[str]) -> None:
        """Show these images last."""
        work.skip([name for name in ids if name in work.paths])

    @app.get("/image/{name}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    def image(name: str, size: Literal["small", "large", "full"] = "large") -> Response:
        """An image in the colours and grey levels that the model sees."""
        if name not in work.paths:
            raise HTTPException(404, "There is no such image.")
        try:
            picture = decode(
                work.root / work.paths[name], Rendering(white_level=work.learned.white_level), _SIDES[size] // 2
            ).image
        except BadImage as error:
            raise HTTPException(422, printable(str(error))) from error
        content = jpeg_of(picture, _SIDES[size], quality=85 if size == "small" else 95)
        return Response(content, media_type="image/jpeg", headers={"cache-control": "private, max-age=300"})

    return app
