"""model-card.md: what a run knows about its model, with marked gaps for what only its author knows.

People publish this file, so it is built from counts and scores alone, and never from a note that may quote a path.
"""

from typing import Any

from coral_lightning.data.images.preprocessing import Size
from coral_lightning.ordinal.scale import Scale
from coral_lightning.reporting import summary, tables
from coral_lightning.runs.directory import sections
from coral_lightning.settings import TrainSettings
from coral_lightning.version import __version__

_SUBJECTS = {
    "given": "The author named the subjects, and there are {groups:,}.",
    "named": "The subjects were taken from a column or folder that is named like an id, and there are {groups:,}.",
    "images": "The subjects were inferred from names and confirmed by the images, and there are {groups:,}.",
    "precaution": "Small groups of images were kept together as a precaution, but subjects were not checked.",
    "not checked": "Subjects were not checked, so one subject may occur in several splits.",
    "independent": "The author stated that the images have no subjects in common.",
}


def model_card(metrics: dict[str, Any], plan: TrainSettings, licence: str | None) -> str:
    """The card of a run. `licence` is that of the backbone's published weights, if it is known."""
    whole, data, text = metrics["test"], metrics["data"], tables.markdown_text
    size, training = Size.of(plan.image_size), metrics["training"]
    parts = [
        f"# Model card: {text(metrics['model']['name'])}",
        'Each line that starts with "TO FILL IN" asks for something that only the author knows.',
        "## Purpose",
        _gap("What the model is for, who may use it, and what it must not be used for."),
        "## The model",
        f"It was trained with coral_lightning {__version__}, by the recipe {text(plan.recipe)} with the "
        f"seed {plan.seed}. It sees images of {size.height} x {size.width} pixels. {summary.training_remark(training)}",
        *(
            f"{f'The target {text(name)} has' if name else 'It has'} the scale {text(Scale(tuple(test['ranks'])))}."
            for name, test in sections(whole).items()
        ),
        "## Data",
        "The images were split into {train:,} for training, {val:,} for validation and {test:,} for testing. ".format(
            **data["images"]
        )
        + _SUBJECTS[data["subjects"]["basis"]].format(**data["subjects"]),
        *(remark for remark in summary.data_remarks(data | {"notes": []}) if remark.startswith("Leak")),
        _gap("Where and when the images were taken, with which devices, of which population, and with what consent."),
        _gap("Who graded them, and by which definition of each grade."),
        "## Scores",
        "These are from the test split. Figures in brackets are 95% confidence intervals.",
    ]
    for name, test in sections(whole).items():
        shown = [tables.headline_table(", ".join(filter(None, [name, f"{test['n']:,} {whole['unit']}"])), test)]
        shown += [tables.agreement_table(test["raters"])] if "raters" in test else []
        parts += [*(table.as_markdown().rstrip() for table in shown), text(summary.baseline_remark(test))]
    # The values of a column may be names or paths, so the author chooses which subgroups to publish.
    parts += [_gap("The scores of the subgroups that matter. report.html has them.")] * bool(whole["by"])
    limits = [
        "The scores hold for images like the training images. For another site, device or population, measure them "
        "again with `evaluate`, and adapt the model with `calibrate`.",
        "The model can output only the grades of its scale, and its flag does not catch every unfamiliar image.",
        *(text(warning.partition(" Cross-validate")[0]) for warning in summary.all_warnings(whole)),
    ]
    parts += ["## Limits", "\n".join(f"- {limit}" for limit in limits), _gap("Known failures, and risks to people.")]
    parts += ["## Licences", _weights(plan, licence), _gap("The licence of the images, and that of this model.")]
    return "\n\n".join(parts) + "\n"


def _gap(question: str) -> str:
    return f"> TO FILL IN: {question}"


def _weights(plan: TrainSettings, licence: str | None) -> str:
    published = f"The published weights of {tables.markdown_text(plan.backbone.name)} have the licence {licence}."
    if plan.init or isinstance(plan.backbone.pretrained, str):
        start = f"Training started from {'an earlier model' if plan.init else 'a file of weights'}."
        return f"{start} {published * bool(licence)}\n\n{_gap('Where those weights came from, and their licence.')}"
    if not plan.backbone.pretrained:
        return "Training started from random weights."
    return f"{published} Training started from them." if licence else _gap("The licence of the pretrained weights.")
