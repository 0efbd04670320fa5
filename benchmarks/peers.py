"""What the two PyTorch contenders share."""

import math
import os

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks import cases, twin

IGNORE = 255


def device_memory():
    return torch.cuda.max_memory_allocated()


def device_of(setting):
    return torch.device("cuda" if setting.gpu else "cpu")


def load_twin(setting, **options):
    torch.backends.cudnn.benchmark = True
    model = twin.SPNet(classes=cases.CLASSES, **options)
    model.load_state_dict(load_file(setting.folder / "weights.safetensors"))
    return model.to(device_of(setting))


def sgd(model, **options):
    heads = [*model.head.parameters(), *model.auxlayer.parameters()]
    groups = [{"params": model.pretrained.parameters()}, {"params": heads, "lr": 0.04}]
    return torch.optim.SGD(groups, lr=0.004, momentum=0.9, weight_decay=1e-4, **options)


def loss_of(model, images, labels):
    main, aux = (torch.nn.functional.cross_entropy(x, labels, ignore_index=IGNORE) for x in model(images))
    return main + 0.4 * aux


def normalized(rgb):
    """(..., h, w, 3) → (..., 3, h, w)"""
    mean, std = (torch.as_tensor(255 * x, device=rgb.device) for x in (cases.MEAN, cases.STD))
    return ((rgb.float() - mean) / std).movedim(-1, -3)


def scaled(size, scale):
    return [round(round(scale * cases.BASE_SIZE) / max(size) * side) for side in size]


def margins(size):
    """The padding before and after each axis that makes it hold a window."""
    return [(spare // 2, spare - spare // 2) for spare in (max(cases.CROP - side, 0) for side in size)]


def corners(size):
    starts = ([*range(0, side - cases.CROP, math.ceil(cases.CROP * 2 / 3)), side - cases.CROP] for side in size)
    rows, columns = starts
    return [(top, left) for top in rows for left in columns]


class Examples(torch.utils.data.Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)


def pipeline(examples):
    """Times a DataLoader with one worker for each core that ours would use."""
    count = cases.PIPELINE_BATCH * cases.PIPELINE_BATCHES
    sampler = torch.utils.data.RandomSampler(examples, num_samples=count)
    loader = torch.utils.data.DataLoader(
        examples, cases.PIPELINE_BATCH, sampler=sampler, num_workers=min(os.cpu_count(), 16), persistent_workers=True
    )
    return lambda: [float(np.mean([(labels[:, ::16, ::16] != IGNORE).numpy() for _, labels in loader]))]
