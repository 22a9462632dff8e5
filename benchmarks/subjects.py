"""How often the search for subjects misses them, and how often it invents them, over many naming schemes.

python -m benchmarks.subjects
"""

import string
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from coral_lightning.data.split.keys import column_keys, path_keys
from coral_lightning.data.split.neighbours import thumbnail
from coral_lightning.data.split.subjects import Basis, Subjects, find_subjects

# A scheme is a path, then any columns. `s` is the subject, `v` its view, and `n` a running number.
WITH_SUBJECTS = """
{label}/{s}_{v}.png; {label}/{v}_{s}.png; {label}/{v:03}_{id}.png; {label}/{id}{v:02}.png; {label}/{letters}{v}.png
{label}/{hash}-{id}.png; {label}/{id}-{hash}.png; {label}/{date}_K{s}_{v}.png; {label}/{site}-{hash}-{id}.png
{label}/IMG_{id}_png.rf.{hash}.jpg; {label}/leaf {s} ({v}).png; {label}/{side}{v}_apple{s}.png; {label}/{s:03}A{v}.png
{label}/{id}/{v}.png; {label}/{id}/visit{v}/scan.png; {label}/{site}/{id}/{hash}.png; {label}/view{v}/{id}.png
{label}/{n}_{name}_{age}.png; {label}/{age}_{name}_{v:04}.png; {label}/{name}{v}.png; {label}/{subject_hash}_{v}.png
{label}/{n}.{subject_hash}.png; {label}/{site}_{s_in_site}_{v}.png; {label}/{s_in_label}_{v}.png
{label}/{id}_{side}_{v}.png; {label}/patient{s}/{hash}.png; {label}/s{s}_t{v}/{n}.png; {label}_{id}_{v}.png
{label}/v{v}s{s}.png; {label}/{date}/{id}-{v}.png; {split}/{label}/{id}_{v}.png; {label}/a_b_c_d_e_f_{id}_{v}.png
{hash}.png patient_id={id}; {hash}.png tree={letters} site={site}; {hash}.png age={age} who={name}
{hash}.png lesion_id={id}-{side} PatientID={id}; {hash}.png x={id}-{side} y={id}; {hash}.png video=v{s} frame={v}
"""
WITHOUT_SUBJECTS = """
{label}/IMG_{n:04}.png; {label}/{hash}.png; {label}/{n_in_label}.png; {label}/{site}/{hash}.png; {label}/{site}_{n}.png
{label}/{site}_{side}_{n}.png; {label}/cam{site_number}/{n}.png; {label}/{site_number}/{n}.png; {shard}/{hash}.png
{label}/{date}_{n}.png; {label}/{age}_{side}_{hash}.png; {label}/{label}_{n}.png; {label}/{kind}/{hash}.png
{label}/{kind}_{n}.png; {split}/{label}/{n}.png; {label}/flickr_{hash}.png; {label}/{hash}-{hash}.png
{hash}.png age={age}; {hash}.png site={site} view={side}; {hash}.png diagnosis={kind}; {hash}.png x={kind}
{hash}.png site_id={site_number}; {hash}.png class_id={label}; {hash}.png image_id={n}; {hash}.png day={date}
"""
LABELS, SITES = 4, 4


class Outcome(NamedTuple):
    scheme: str
    subjects: Subjects
    parted: float  # the share of images whose subject is not in one group

    @property
    def is_claimed(self) -> bool:
        return self.subjects.basis in (Basis.NAMED, Basis.IMAGES)


def schemes(text: str) -> list[str]:
    return [scheme.strip() for line in text.strip().splitlines() for scheme in line.split(";")]


def trials(has_subjects: bool, subjects: int, views: int, likeness: float, seed: int) -> Iterator[Outcome]:
    """The site and the diagnosis always show in the pixels. Any subject makes up `likeness` of them."""
    random, looks, rows, thumbnails = np.random.default_rng(seed), {}, [], []
    for n in range(subjects * views):
        s, v = divmod(n, views) if has_subjects else (n, int(random.integers(views)))
        label, site = s % LABELS, s // LABELS % SITES
        kind = ["naevus", "melanoma", "keratosis", "carcinoma"][label] + ["", " early"][s // LABELS // SITES % 2]
        own = np.random.default_rng([seed, s])
        rows.append(
            {"n": n, "s": s, "v": v, "label": label, "id": 10_000 + 37 * s, "site": "NESW"[site], "kind": kind}
            | {"site_number": site, "s_in_site": s // (LABELS * SITES) * LABELS + label, "side": "LR"[v % 2]}
            | {"s_in_label": s // LABELS, "n_in_label": n // LABELS, "shard": f"{n % 25:02}"}
            | {"hash": random.bytes(6).hex(), "subject_hash": own.bytes(6).hex(), "age": own.integers(20, 80)}
            | {"letters": string.ascii_lowercase[s % 26] * (1 + s // 26), "split": ["train", "test"][s % 5 == 0]}
            | {"name": "_".join("".join(own.choice(list("aeiklmnorst"), 5)) for _ in range(1 + s % 3))}
            | {"date": f"2024-0{1 + random.integers(3)}-{1 + random.integers(9):02}"}
        )
        shares = {("subject", s): likeness, ("site", site): 0.25, ("kind", kind): 0.2, ("own", n): 0.45}
        parts = [share * looks.setdefault(part, random.random((8, 8, 3))) for part, share in shares.items()]
        image = Image.fromarray((255 * sum(parts) / sum(shares.values())).astype(np.uint8)).resize((32, 32))
        thumbnails.append(thumbnail(np.asarray(image)))
    ranks, truth = (np.array([row[name] for row in rows]) for name in ("label", "s"))
    for scheme in schemes(WITH_SUBJECTS if has_subjects else WITHOUT_SUBJECTS):
        path, *columns = scheme.replace(".png ", ".png|").replace("} ", "}|" if "=" in scheme else "} ").split("|")

        def filled(template: str) -> np.ndarray:
            return np.array([template.format(**row) for row in rows], dtype=object)

        table = {name: filled(template) for name, template in (column.split("=") for column in columns)}
        keys = [*column_keys(table, np.zeros(len(rows), int)), *path_keys(filled(path), ranks)]
        found = find_subjects(keys, ranks, np.arange(len(rows)), np.array(thumbnails))
        codes = pd.Series(np.where(found.codes < 0, -1 - np.arange(len(rows)), found.codes))
        yield Outcome(scheme, found, float((codes.groupby(truth).transform("nunique") > 1).mean()))


def main() -> None:
    print("| Subjects x images | Likeness | Schemes with a subject missed | Schemes with a subject invented |")
    print("|---|--:|--:|--:|")
    for subjects, views in ((20, 30), (48, 4), (300, 2)):
        for likeness in (0.5, 0.3):
            with_, without = (
                [outcome for seed in range(2) for outcome in trials(has_subjects, subjects, views, likeness, seed)]
                for has_subjects in (True, False)
            )
            wrong = [one for one in with_ if one.parted], [one for one in without if one.is_claimed]
            counts = " | ".join(f"{len(bad)} of {len(all_)}" for bad, all_ in zip(wrong, (with_, without), strict=True))
            print(f"| {subjects} x {views} | {likeness} | {counts} |")
            for outcome in {outcome.scheme: outcome for part in wrong for outcome in part}.values():
                print(f"    {outcome.scheme}: {outcome.subjects.basis}, {outcome.subjects.key.description}")


if __name__ == "__main__":
    main()
