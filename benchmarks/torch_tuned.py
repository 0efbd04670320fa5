"""The cases as a good PyTorch user would run them: bfloat16, channels last, batched, on the device."""

import torch
import torch.nn.functional as F

from benchmarks import cases, peers
from benchmarks.peers import device_memory as device_memory


def _model(setting):
    torch.set_float32_matmul_precision("high" if setting.gpu else "highest")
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
        return logits[0, :, 20, 30].tolist()

    return work


def multiscale_eval(setting):
    model, device = _model(setting).eval().requires_grad_(False), peers.device_of(setting)
    examples, windows = setting.validation(), 4 if setting.gpu else 1

    def mirrored(x):
        probs = model(torch.cat([x, x.flip(3)])).float().softmax(1)
        return (probs[:windows] + probs[windows:].flip(3)) / 2

    mirrored = _mixed(mirrored, setting)

    def probabilities(crops):
        for start in range(0, len(crops), windows):
            batch = (crops[start : start + windows] + crops[-1:] * windows)[:windows]
            yield from mirrored(torch.cat(batch).contiguous(memory_format=torch.channels_last))

    def predict(image):
        sizes = [peers.scaled(image.shape[2:], scale, setting.base_size) for scale in cases.SCALES]
        views = [peers.view(image, size, setting.crop) for size in sizes]
        crops = [view[window] for view in views for window in peers.windows(view.shape[2:], setting.crop)]
        results, total = probabilities(crops), 0
        for size, view in zip(sizes, views, strict=True):
            sums = torch.zeros(1, *view.shape[2:], cases.CLASSES, device=device).permute(0, 3, 1, 2)
            counts = torch.zeros(view.shape[2:], device=device)
            for window in peers.windows(view.shape[2:], setting.crop):
                sums[window] += next(results)
                counts[window] += 1
            mean = peers.unpadded(sums.div_(counts), size, setting.crop)
            total += F.interpolate(mean, image.shape[2:], mode="bilinear")
        return total[0].argmax(0)

    @torch.no_grad()
    def work():
        counts = 0
        for pair in examples:
            image, labels = (torch.from_numpy(x).to(device) for x in pair)
            prediction = predict(peers.normalized(image[None]))
            counts += prediction[labels != peers.IGNORE].bincount(minlength=cases.CLASSES)
        return counts.tolist()

    return work
