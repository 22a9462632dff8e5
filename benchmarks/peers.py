"""The alternatives, each given its best chance: images resized once, pretrained ResNet-18, and bf16 where it is fast.

loop:   plain PyTorch with coral-pytorch's layer and loss, biases started from the labels, AdamW and one cycle.
fastai: vision_learner, unfrozen, and fit_one_cycle, on squished images: a classifier of grades, a regression of ages.

The last line printed is the validation MAE, then the test MAE.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image

from coral_lightning.model.devices import has_fast_bf16

BACKBONE, BATCH = "resnet18.tv_in1k", 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16, enabled=has_fast_bf16(torch.device(DEVICE)))


def loop(images, ranks, splits, options):
    from coral_pytorch.layers import CoralLayer
    from coral_pytorch.losses import coral_loss

    pixels, train = torch.from_numpy(images).to(DEVICE), torch.from_numpy(np.flatnonzero(splits == "train"))
    levels = (torch.tensor(ranks)[:, None] > torch.arange(ranks.max())).float().to(DEVICE)
    backbone = timm.create_model(BACKBONE, pretrained=True, num_classes=0).to(DEVICE, memory_format=torch.channels_last)
    head = CoralLayer(512, ranks.max() + 1).to(DEVICE)
    head.coral_bias.data = 2 * levels[train].mean(0).logit(1e-4)
    optimizer = torch.optim.AdamW(
        [{"params": part.parameters()} for part in (backbone, head)], weight_decay=0.05, fused=True
    )
    steps = options.epochs * (len(train) // BATCH)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [options.lr, 5 * options.lr], steps, pct_start=0.15)

    def logits(batch):
        with autocast():
            features = backbone((batch.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225)
        return head(features.float())

    for _ in range(options.epochs):
        for rows in train[torch.randperm(len(train))].split(BATCH)[: len(train) // BATCH]:
            batch = torch.where(torch.rand(BATCH, 1, 1, 1, device=DEVICE) < 0.5, pixels[rows].flip(2), pixels[rows])
            optimizer.zero_grad()
            coral_loss(logits(batch), levels[rows]).backward()
            optimizer.step()
            cycle.step()
    backbone.eval()
    with torch.no_grad():
        return torch.cat([(logits(batch) > 0).sum(1) for batch in pixels[splits != "train"].split(64)]).cpu().numpy()


def fastai(images, ranks, splits, options):
    from fastai.vision import all as fast

    class Bfloat16(fast.Callback):
        def before_batch(self):
            self.context = autocast()
            self.context.__enter__()

        def after_pred(self):
            self.context.__exit__(None, None, None)
            self.learn.pred = self.pred.float()

    order, classifies = np.flatnonzero(splits != "test"), ranks.max() < 10
    block = fast.DataBlock(
        (fast.ImageBlock, fast.CategoryBlock if classifies else fast.RegressionBlock),
        get_x=images.__getitem__,
        get_y=lambda row: (int if classifies else float)(ranks[row]),
        splitter=fast.IndexSplitter(np.flatnonzero(splits[order] == "val")),
        batch_tfms=[fast.Flip()],
    )
    loaders = block.dataloaders(order.tolist(), bs=BATCH, num_workers=0)
    regression = {} if classifies else {"y_range": (-0.5, ranks.max() + 0.5), "loss_func": fast.L1LossFlat()}
    learner = fast.vision_learner(loaders, BACKBONE, cbs=[Bfloat16()], **regression)
    learner.model.to(memory_format=torch.channels_last)
    with learner.no_bar(), learner.no_logging():
        learner.unfreeze()
        learner.fit_one_cycle(options.epochs, slice(options.lr / 10, options.lr))
        estimates, _ = learner.get_preds(dl=loaders.test_dl(np.flatnonzero(splits != "train").tolist()))
    return ((estimates.cumsum(1) < 0.5).sum(1) if classifies else estimates[:, 0].round().clamp(0, ranks.max())).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["loop", "fastai"])
    parser.add_argument("table", type=Path, help="a run's splits.csv, with whole numbers as labels")
    parser.add_argument("root", type=Path)
    for name, kind in (("size", int), ("epochs", int), ("lr", float), ("seed", int)):
        parser.add_argument(name, type=kind)
    options = parser.parse_args()
    table = pd.read_csv(options.table)
    torch.manual_seed(options.seed)

    def read(path):
        return np.asarray(Image.open(options.root / path).convert("RGB").resize((options.size,) * 2, Image.BILINEAR))

    with ThreadPoolExecutor() as pool:
        images = np.stack(list(pool.map(read, table["path"])))
    ranks, splits = (table["label"] - table["label"].min()).to_numpy(), table["split"].to_numpy(str)
    held = splits != "train"
    errors = np.abs({"loop": loop, "fastai": fastai}[options.peer](images, ranks, splits, options) - ranks[held])
    print(*(errors[splits[held] == name].mean() for name in ("val", "test")))


if __name__ == "__main__":
    main()
