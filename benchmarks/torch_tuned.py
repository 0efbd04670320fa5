"""The cases as a good PyTorch user would run them: bfloat16, channels last, batched, on the device."""

import random

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import cases, peers
from benchmarks.peers import device_memory as device_memory
from spnet_jax.runtime import keep_freed_memory

CROP = cases.CROP


def start(setting):
    cv2.setNumThreads(0)
    torch.set_float32_matmul_precision("high" if setting.gpu else "highest")
    if not setting.gpu:
        keep_freed_memory()  # the allocator setting that helps us helps PyTorch too


def _model(setting):
    return peers.load_twin(setting).to(memory_format=torch.channels_last)


def _mixed(function, setting):
    function = torch.autocast(peers.device_of(setting).type, torch.bfloat16)(function)
    return torch.compile(function, dynamic=False) if setting.compile else function


def train_step(setting):
    model, device = _model(setting), peers.device_of(setting)
    optimizer, batch = peers.sgd(model, fused=True), [torch.from_numpy(x) for x in setting.batch()]
    batch = [x.pin_memory() for x in batch] if setting.gpu else batch
    loss_of = _mixed(lambda images, labels: peers.loss_of(model, peers.normalized(images), labels.long()), setting)

    def work():
        losses = []
        for _ in range(setting.repeats):
            loss = loss_of(*(x.to(device, non_blocking=True) for x in batch))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return [losses[0].item()]

    return work


def inference(setting):
    forward = _mixed(_model(setting).eval().requires_grad_(False).forward, setting)
    images = peers.normalized(torch.from_numpy(setting.batch()[0]).to(peers.device_of(setting)))

    @torch.no_grad()
    def work():
        for _ in range(setting.repeats):
            logits = forward(images)
        return logits[0, :, 200, 300].tolist()

    return work


def multiscale_eval(setting):
    model, device, windows = (
        _model(setting).eval().requires_grad_(False),
        peers.device_of(setting),
        4 if setting.gpu else 1,
    )

    def mirrored(x):
        probs = model(torch.cat([x, x.flip(3)])).float().softmax(1)
        return (probs[:windows] + probs[windows:].flip(3)) / 2

    mirrored = _mixed(mirrored, setting)

    def probabilities(crops):
        for start in range(0, len(crops), windows):
            batch = (crops[start : start + windows] + crops[-1:] * windows)[:windows]
            yield from mirrored(torch.cat(batch).contiguous(memory_format=torch.channels_last))

    def predict(image):
        sizes = [peers.scaled(image.shape[2:], scale) for scale in cases.SCALES]
        views = [F.pad(F.interpolate(image, s, mode="bilinear"), sum(peers.margins(s)[::-1], ())) for s in sizes]
        crops = [v[..., y : y + CROP, x : x + CROP] for v in views for y, x in peers.corners(v.shape[2:])]
        results, total = probabilities(crops), 0
        for (h, w), view in zip(sizes, views, strict=True):
            sums = torch.zeros(1, *view.shape[2:], cases.CLASSES, device=device).permute(0, 3, 1, 2)
            counts = torch.zeros(view.shape[2:], device=device)
            for y, x in peers.corners(view.shape[2:]):
                sums[..., y : y + CROP, x : x + CROP] += next(results)
                counts[y : y + CROP, x : x + CROP] += 1
            (top, _), (left, _) = peers.margins((h, w))
            total += F.interpolate(
                sums.div_(counts)[..., top : top + h, left : left + w], image.shape[2:], mode="bilinear"
            )
        return total[0].argmax(0)

    @torch.no_grad()
    def work():
        counts = 0
        for pair in setting.files("validation"):
            image, labels = (torch.from_numpy(x).to(device) for x in _read(*pair))
            prediction = predict(peers.normalized(image[None]))
            counts += prediction[labels != peers.IGNORE].bincount(minlength=cases.CLASSES)
        return counts.tolist()

    return work


def _read(image, mask):
    return cv2.imread(image, cv2.IMREAD_COLOR_RGB), cv2.imread(mask, cv2.IMREAD_GRAYSCALE) - 1


class _Examples(peers.Examples):
    def __getitem__(self, index):
        """One warp in uint8."""
        image, labels = _read(*self.files[index])
        scale, centre = random.uniform(0.5, 2), np.array(labels.shape[::-1]) / 2
        matrix = cv2.getRotationMatrix2D(centre, random.uniform(-10, 10), scale)
        matrix[:, 2] += CROP / 2 - centre + [random.uniform(-1, 1) * max(c * scale - CROP / 2, 0) for c in centre]
        if random.random() < 0.5:
            matrix[0] = [0, 0, CROP - 1] - matrix[0]
        image = cv2.warpAffine(image, matrix, (CROP, CROP), borderValue=(255 * cases.MEAN).tolist())
        image = cv2.GaussianBlur(image, (5, 5), 0) if random.random() < 0.5 else image
        return image, cv2.warpAffine(labels, matrix, (CROP, CROP), flags=cv2.INTER_NEAREST, borderValue=peers.IGNORE)


def input_pipeline(setting):
    return peers.pipeline(_Examples(setting.files("training")))
