"""The cases as the authors' code runs them: float32, one window at a time, float images in OpenCV."""

import random

import cv2
import numpy as np
import torch

from benchmarks import cases, peers
from benchmarks.peers import device_memory as device_memory

CROP = cases.CROP


def start(setting):
    cv2.setNumThreads(0)


def train_step(setting):
    model, device = peers.load_twin(setting, as_released=True), peers.device_of(setting)
    optimizer, (images, labels) = peers.sgd(model), map(torch.from_numpy, setting.batch())
    images, labels = peers.normalized(images).contiguous(), labels.long()

    def work():
        losses = []
        for _ in range(setting.repeats):
            loss = peers.loss_of(model, images.to(device), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses[:1]

    return work


def inference(setting):
    model = peers.load_twin(setting, as_released=True).eval()
    images = peers.normalized(torch.from_numpy(setting.batch()[0])).contiguous().to(peers.device_of(setting))

    @torch.no_grad()
    def work():
        for _ in range(setting.repeats):
            logits = model(images)
        return logits[0, :, 200, 300].tolist()

    return work


def _read(image, mask):
    return cv2.imread(image, cv2.IMREAD_COLOR_RGB).astype(np.float32), cv2.imread(mask, cv2.IMREAD_GRAYSCALE) - 1


def multiscale_eval(setting):
    model = peers.load_twin(setting, as_released=True).eval()

    def window(rgb):
        x = peers.normalized(torch.from_numpy(rgb)).contiguous()[None].to(peers.device_of(setting))
        probs = model(torch.cat([x, x.flip(3)])).softmax(1)
        return ((probs[0] + probs[1].flip(2)) / 2).cpu().numpy().transpose(1, 2, 0)

    def at_scale(image, scale):
        h, w = peers.scaled(image.shape[:2], scale)
        (top, bottom), (left, right) = peers.margins((h, w))
        padded = cv2.copyMakeBorder(
            cv2.resize(image, (w, h)), top, bottom, left, right, cv2.BORDER_CONSTANT, value=(255 * cases.MEAN).tolist()
        )
        sums, counts = np.zeros((*padded.shape[:2], cases.CLASSES)), np.zeros((*padded.shape[:2], 1))
        for y, x in peers.corners(padded.shape[:2]):
            sums[y : y + CROP, x : x + CROP] += window(padded[y : y + CROP, x : x + CROP])
            counts[y : y + CROP, x : x + CROP] += 1
        sums /= counts
        # OpenCV 5 resizes at most 128 channels in a call.
        halves = np.split(sums[top : top + h, left : left + w], 2, axis=-1)
        return np.concatenate([cv2.resize(half, image.shape[1::-1]) for half in halves], -1)

    @torch.no_grad()
    def work():
        counts = 0
        for image, labels in (_read(*pair) for pair in setting.files("validation")):
            prediction = sum(at_scale(image, scale) for scale in cases.SCALES).argmax(-1)
            counts += np.bincount(prediction[labels != peers.IGNORE], minlength=cases.CLASSES)
        return counts.tolist()

    return work


class _Examples(peers.Examples):
    def __getitem__(self, index):
        image, labels = _read(*self.files[index])
        scale, angle, flip = random.uniform(0.5, 2), random.uniform(-10, 10), random.random() < 0.5
        size = [round(side * scale) for side in labels.shape]
        rotation = cv2.getRotationMatrix2D((size[1] / 2, size[0] / 2), angle, 1)
        (top, bottom), (left, right) = peers.margins(size)
        y, x = (random.randint(0, max(side - CROP, 0)) for side in size)

        def transform(pixels, interpolation, fill, blur):
            pixels = cv2.resize(pixels, size[::-1], interpolation=interpolation)
            pixels = cv2.warpAffine(pixels, rotation, size[::-1], flags=interpolation, borderValue=fill)
            pixels = cv2.GaussianBlur(pixels, (5, 5), 0) if blur else pixels
            pixels = cv2.flip(pixels, 1) if flip else pixels
            if min(size) < CROP:
                pixels = cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=fill)
            return torch.from_numpy(pixels[y : y + CROP, x : x + CROP])

        image = transform(image, cv2.INTER_LINEAR, (255 * cases.MEAN).tolist(), random.random() < 0.5)
        return peers.normalized(image), transform(labels, cv2.INTER_NEAREST, peers.IGNORE, False).long()


def input_pipeline(setting):
    return peers.pipeline(_Examples(setting.files("training")))
