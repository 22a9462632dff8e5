"""Whether one model's errors are really lower than another's on the same images."""

import numpy as np

from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring.confidence import Subjects, too_few_subjects
from coral_lightning.scoring.metrics import usual_step


def judge_difference(
    gaps: np.ndarray, groups: np.ndarray, scale: Scale, names: tuple[str, str], comparisons: int
) -> tuple[list[float] | None, str]:
    """The 95% interval of the mean gap, and a verdict. A gap is the error of `names[0]` minus that of `names[1]`."""
    subjects, better = Subjects(groups), names[int(gaps.mean() > 0)]
    interval, strict = (
        subjects.difference_interval(gaps, usual_step(scale), 1 - 0.05 / count) for count in (1, comparisons)
    )
    if interval is None or strict is None:
        return None, f"No verdict is possible with {too_few_subjects(subjects.count, subjects.effective_count)}."
    if interval[0] <= 0 <= interval[1]:
        return interval, "No difference is shown: the gap is within noise."
    if strict[0] <= 0 <= strict[1]:
        return interval, f"{better} may be better, but among {comparisons} comparisons this could be chance."
    return interval, f"{better} is better, beyond the noise of the test images."
