"""The usual pipeline from public parts: coral-pytorch, torchvision and a per-image Pillow DataLoader.

plain: the paper's set-up, 3 workers in fp32.
tuned: all cores, persistent workers, pinned memory, channels-last, and bf16 where the hardware has it.
bare:  (predict only) the tuned network in fp32 on a ready batch, with no decoding.

The last line printed is each epoch's rate in images per second.
"""

import argparse
import time
from pathlib import Path

import torch
from coral_pytorch.dataset import proba_to_label
from coral_pytorch.layers import CoralLayer
from coral_pytorch.losses import coral_loss
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

from coral_lightning.model.devices import has_fast_bf16
from coral_lightning.system.parallel import usable_cores

FIRST_AGE, AGES = 21, 40


class Faces(Dataset):
    def __init__(self, files: list[Path], training: bool) -> None:
        crop = transforms.RandomCrop(120) if training else transforms.CenterCrop(120)
        self.files = files
        self.transform = transforms.Compose([transforms.Resize((128, 128)), crop, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        file = self.files[index]
        levels = torch.arange(AGES - 1) < int(file.name.partition("_")[0]) - FIRST_AGE
        return self.transform(Image.open(file).convert("RGB")), levels.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["train", "predict"])
    parser.add_argument("style", choices=["plain", "tuned", "bare"])
    parser.add_argument("listing", type=Path, help="a file with one image path per line")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    training, tuned = options.job == "train", options.style != "plain"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layout = torch.channels_last if tuned else torch.contiguous_format
    bf16 = options.style == "tuned" and has_fast_bf16(device)
    torch.backends.cudnn.benchmark = tuned

    model = models.resnet34()
    model.fc = CoralLayer(512, AGES)
    model.to(device, memory_format=layout).train(training)
    optimizer = torch.optim.Adam(model.parameters(), 5e-4) if training else None
    faces = Faces([Path(line) for line in options.listing.read_text().splitlines()], training)
    batches = DataLoader(
        faces,
        batch_size=32 if tuned and not training and device == "cpu" else 256,
        shuffle=training,
        num_workers=usable_cores() if tuned else 3,
        persistent_workers=tuned,
        pin_memory=tuned and device == "cuda",
    )
    if options.style == "bare":
        batches = [next(iter(batches))] * len(batches)

    rates = []
    for _ in range(options.epochs):
        started, seen, labels = time.perf_counter(), 0, []
        for images, levels in batches:
            with torch.set_grad_enabled(training), torch.autocast(device, torch.bfloat16, enabled=bf16):
                logits = model(images.to(device, non_blocking=tuned, memory_format=layout)).float()
            if optimizer:
                optimizer.zero_grad()
                coral_loss(logits, levels.to(device, non_blocking=tuned)).backward()
                optimizer.step()
            labels.append(proba_to_label(logits.sigmoid()))
            seen += len(images)
        torch.cat(labels).cpu()  # waits for the GPU
        rates.append(seen / (time.perf_counter() - started))
    print(*rates)


if __name__ == "__main__":
    main()
