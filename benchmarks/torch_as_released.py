"""The cases as the authors' code runs them: float32, one window at a time, summed on the host."""

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import cases, peers
from benchmarks.peers import device_memory as device_memory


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
        return logits[0, :, 20, 30].tolist()

    return work


def multiscale_eval(setting):
    model, examples = peers.load_twin(setting, as_released=True).eval(), setting.validation()

    def probabilities(crop):
        x = crop.contiguous().to(peers.device_of(setting))
        probs = model(torch.cat([x, x.flip(3)])).softmax(1)
        return ((probs[:1] + probs[1:].flip(3)) / 2).cpu()

    def at_scale(image, scale):
        size = peers.scaled(image.shape[2:], scale, setting.base_size)
        view = peers.view(image, size, setting.crop)
        sums, counts = torch.zeros(1, cases.CLASSES, *view.shape[2:], dtype=torch.float64), torch.zeros(view.shape[2:])
        for window in peers.windows(view.shape[2:], setting.crop):
            sums[window] += probabilities(view[window])
            counts[window] += 1
        return F.interpolate(peers.unpadded(sums.div_(counts), size, setting.crop), image.shape[2:], mode="bilinear")

    @torch.no_grad()
    def work():
        counts = 0
        for rgb, labels in examples:
            image = peers.normalized(torch.from_numpy(rgb[None]))
            prediction = sum(at_scale(image, scale) for scale in cases.SCALES)[0].numpy().argmax(0)
            counts += np.bincount(prediction[labels != peers.IGNORE], minlength=cases.CLASSES)
        return counts.tolist()

    return work
