"""A user's module, with one of each thing that can be registered."""

from pathlib import Path

import pandas as pd
import timm
from torch import nn

from coral_lightning import OrdinalHead, Source, register_backbone, register_head, register_reader


@register_head("two_layers")
class TwoLayers(OrdinalHead):
    def __init__(self, in_features, num_ranks):
        super().__init__(in_features, num_ranks)
        self.layers = nn.Sequential(nn.Linear(in_features, 32), nn.ReLU(), nn.Linear(32, num_ranks - 1))

    def logits(self, features):
        return self.layers(features)


@register_backbone("one_conv")
def one_conv(image_size, pretrained):
    return nn.Sequential(nn.Conv2d(3, 8, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@timm.models.register_model
def my_timm_net(pretrained=False, **options):
    return one_conv(None, pretrained)


@register_reader("by_first_digit")
def by_first_digit(settings):
    files = sorted(Path(settings.root).glob("*/*.png"))
    return Source(
        settings.root, pd.DataFrame({"path": list(map(str, files)), "label": [int(file.name[0]) for file in files]})
    )
