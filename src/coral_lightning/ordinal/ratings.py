"""The separate ratings behind the labels of a target."""

from typing import NamedTuple

import numpy as np


class Ratings(NamedTuple):
    """Each array has one entry for each rating."""

    images: np.ndarray  # the number of the image that was rated
    values: np.ndarray  # in the scale's units
    weights: np.ndarray  # 1, or a count of votes
    raters: np.ndarray  # a name, or "" for votes

    def of_images(self, images: np.ndarray) -> "Ratings":
        """The ratings of some images, which are given in rising order and are numbered anew from 0."""
        kept = Ratings(*(part[np.isin(self.images, images)] for part in self))
        return kept._replace(images=np.searchsorted(images, kept.images))
