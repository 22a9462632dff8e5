import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coral_lightning.data.augment import DRAWS_PER_IMAGE, augment
from coral_lightning.data.batches import EvaluationBatches, PixelStore, Rows, Shard, TrainingBatches, batch_sizes
from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.settings import AugmentSettings

IMAGE = torch.randint(256, (1, 24, 24, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def numbered_store(count):
    return PixelStore(np.arange(count, dtype=np.uint8).repeat(48).reshape(count, 4, 4, 3), torch.device("cpu"))


def test_crops_reach_every_offset_and_mirror_exactly():
    draws = torch.rand(300, DRAWS_PER_IMAGE, generator=torch.Generator().manual_seed(0))
    crops = augment(IMAGE.expand(300, -1, -1, -1), draws, Size.of(22), AugmentSettings(flip=True))
    plain = [IMAGE[0, top : top + 22, left : left + 22] for top in range(3) for left in range(3)]
    expected = {crop.numpy().tobytes() for crop in plain + [crop.flip(1) for crop in plain]}
    assert {crop.numpy().tobytes() for crop in crops} == expected


def test_a_warp_that_does_nothing_is_the_centre_crop():
    draws = torch.full((1, DRAWS_PER_IMAGE), 0.5).index_fill(1, torch.tensor(2), 0)
    warped = augment(IMAGE, draws, Size.of(20), AugmentSettings(flip=True, rotation=30))
    torch.testing.assert_close(warped, IMAGE[:, 2:22, 2:22].flip(2).float(), atol=1e-2, rtol=0)


@pytest.mark.parametrize("key", [{"shift": 0.1}, {"min_scale": 0.5}, {"rotation": 20}, {"colour": 0.3}, {"erase": 1}])
def test_each_image_has_its_own_draw(key):
    draws = torch.rand(8, DRAWS_PER_IMAGE, generator=torch.Generator().manual_seed(0))
    images = augment(IMAGE.expand(8, -1, -1, -1), draws, Size.of(24), AugmentSettings(**key))
    assert len(images.unique(dim=0)) == 8 and 0 <= images.min() <= images.max() <= 255.01


@given(st.integers(1, 60), st.integers(2, 8), st.integers(1, 4))
def test_shards_stay_in_step_and_see_every_image(count, per_device, devices):
    store, rows, batch = numbered_store(count), Rows(*[torch.arange(count)] * 3), per_device * devices
    shards = [Shard(index, devices) for index in range(devices)]
    sizes = batch_sizes(count, batch, devices, smallest=2 * devices)
    training = [TrainingBatches(store, rows, sizes, s, Size.of(4), AugmentSettings(), 0, lambda: 0) for s in shards]
    evaluation = [
        EvaluationBatches(store, rows, batch, Preprocessing(Size.of(4), Size.of(4)), shard) for shard in shards
    ]
    for loaders in (training, evaluation):
        epochs = [list(loader) for loader in loaders]
        assert {len(epoch) for epoch in epochs} == {len(loaders[0])}
        pixels, _, numbers = (
            torch.cat(part) for part in zip(*(step[:3] for epoch in epochs for step in epoch), strict=True)
        )
        assert set(numbers.tolist()) == set(range(count)) and pixels[:, 0, 0, 0].tolist() == numbers.tolist()
    assert min(sizes) >= 2 * devices


def test_order_follows_seed_and_epoch():
    def order(seed, epoch):
        rows = Rows(*[torch.arange(40)] * 3)
        loader = TrainingBatches(
            numbered_store(40), rows, [40], Shard(), Size.of(4), AugmentSettings(), seed, lambda: epoch
        )
        return tuple(next(iter(loader))[1].tolist())

    assert order(0, 1) == order(0, 1) and len({order(0, 0), order(0, 1), order(1, 0)}) == 3
