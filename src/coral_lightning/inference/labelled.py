"""Opening labelled images for a trained model, and finding those that it has met before."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.prepare import load_dataset
from coral_lightning.data.read.labels import label_key, refuse_codes, scale_from_ranks
from coral_lightning.data.read.names import SPLITS
from coral_lightning.data.read.readers import read_source, with_columns_of_training
from coral_lightning.data.read.source import Source
from coral_lightning.data.split.copies import resemble
from coral_lightning.errors import UserError, require_choice
from coral_lightning.inference.own_data import own_test_set
from coral_lightning.inference.predictor import Predictor
from coral_lightning.model.spec import TargetSpec
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import DatasetSettings


def open_labelled(predictor: Predictor, settings: DatasetSettings, split: str) -> tuple[Dataset, str]:
    """The dataset that `settings` names, or the model's own test split if they name none, and which split it is.

    All its images are marked "test", and its targets are some or all of the model's.
    """
    require_choice("split", split, ["auto", "all", *SPLITS])
    origin, steps = predictor.description.provenances[0], predictor.preprocessings[0]
    scales = {name: _wider_words(scale, settings.ranks_of(name)) for name, scale in predictor.scales.items()}
    if settings.name is None:
        if split not in ("auto", "test"):
            raise UserError(f"split={split} needs dataset=... Without it, the model's own test split is scored.")
        dataset, split = own_test_set(origin, settings, steps, scales), "test"
    else:
        settings = with_columns_of_training(_with_targets(settings, list(scales)), origin.dataset)
        predictor.require_fit_for_cases(settings.case_column is not None)
        source, split = _chosen_split(read_source(settings), split)
        scales |= {"": next(iter(scales.values()))}
        for name, rows in source.labels().items():
            if scales[name].is_numeric and settings.ranks is None:
                refuse_codes(rows, settings.step, known=scales[name].values)
        dataset = load_dataset(source, settings, steps, scales, for_training=False)
        if len(predictor.scales) == 1:
            dataset = replace(dataset, targets=(replace(dataset.target, name=next(iter(predictor.scales))),))
    return replace(dataset, splits=np.full(len(dataset), "test", dtype=object)), split


def chosen_target(predictor: Predictor, name: str | None) -> TargetSpec:
    """The target that the key `target` names. It may be left out if the model has only one."""
    targets = {target.name.casefold(): target for target in predictor.description.targets}
    if len(targets) == 1 and (name is None or "" in targets):
        return next(iter(targets.values()))
    if name is None:
        raise UserError(f"This model has several targets. Choose one with target=NAME: {', '.join(predictor.scales)}.")
    require_choice("target", name.casefold(), list(targets))
    return targets[name.casefold()]


class Met(NamedTuple):
    """For each image of a dataset, how a model has met its case."""

    trained_on: np.ndarray  # also true of a copy
    validated_on: np.ndarray
    subject: np.ndarray  # the model learned from a subject of the same name
    calibrated_on: np.ndarray

    @property
    def learned_from(self) -> np.ndarray:
        return self.trained_on | self.validated_on | self.subject

    @property
    def by_name_alone(self) -> np.ndarray:
        return self.subject & ~self.trained_on & ~self.validated_on


def met_before(predictor: Predictor, dataset: Dataset) -> Met:
    """What any member of the predictor has met."""
    met, description, subjects = np.zeros((4, len(dataset)), dtype=bool), predictor.description, dataset.subjects
    for spec, provenance in zip(description.specs, description.provenances, strict=True):
        steps = predictor.preprocessings[description.preprocessings.index(spec.preprocessing)]
        images = dataset.images.prepared_as(steps)
        known = provenance.training_images, provenance.validation_images, provenance.test_images
        trained_on, validated_on, tested_on = (np.isin(images.digests, digests) for digests in known)
        new = np.flatnonzero(~(trained_on | validated_on | tested_on))
        trained_on[new] = resemble(images.signatures[new], provenance.sketches, surely=True)
        subject = (provenance.subjects_seen(subjects.key) != "") & subjects.are_known
        met |= [trained_on, validated_on, subject, provenance.was_calibrated_on(images.digests, subjects.key)]
    return Met(*(np.isin(dataset.cases, dataset.cases[flags]) for flags in met))


def same_names_remark(count: int) -> list[str]:
    """Two sites may both number their subjects from 1, and then equal names mean nothing."""
    return [
        f"{count:,} images or cases count as learned from only because their subject has the name of one in the "
        "model's training data. If they are other subjects, give them names of their own, as in "
        "'dataset.group_column=new-{patient}'."
    ] * bool(count)


def _with_targets(settings: DatasetSettings, names: list[str]) -> DatasetSettings:
    """The keys that read the model's targets, or those of them that the user has named."""
    if names == [""]:
        if settings.targets and len(settings.targets) > 1:
            raise UserError("This model has one target. Name its column with dataset.label_column.")
        return replace(settings, targets=None, label_column=settings.targets[0]) if settings.targets else settings
    is_labelled_otherwise = settings.name != "table" or settings.raters or settings.label_column != "label"
    if len(names) == 1 and is_labelled_otherwise:
        return settings
    if settings.name != "table" or settings.raters:
        raise UserError(
            f"This model has the targets {', '.join(names)}, so it needs a table with some of those columns."
        )
    spellings = {name.casefold(): name for name in names}
    asked = [
        str(name).casefold()
        for name in settings.targets or ([settings.label_column] if is_labelled_otherwise else names)
    ]
    for name in asked:
        require_choice("dataset.targets", name, list(spellings))
    return replace(settings, targets=[name for key, name in spellings.items() if key in asked])


def _chosen_split(source: Source, split: str) -> tuple[Source, str]:
    splits = source.table["split"]
    if split == "all" or (split == "auto" and not (splits == "test").any()):
        return source, "all"
    split = "test" if split == "auto" else split
    if not (splits == split).any():
        raise UserError(f"This dataset marks no images as {split}. Use split=all.")
    note = f"Scored the {split} split; split=all scores every image."
    return replace(source, table=source.table[splits == split], notes=[*source.notes, note]), split


def _wider_words(scale: Scale, ranks: list[Any] | None) -> Scale:
    if scale.is_numeric or ranks is None:
        return scale
    spellings = {label_key(str(rank)): rank for rank in scale.ranks}
    wider = tuple(spellings.get(label_key(str(rank)), rank) for rank in scale_from_ranks(ranks).ranks)
    if tuple(rank for rank in wider if rank in scale.ranks) != scale.ranks:
        raise UserError(f"dataset.ranks must hold the model's ranks in their order: {scale}.")
    return Scale(wider)
