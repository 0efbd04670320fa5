"""SPNet in PyTorch, written from the model's definition, with the names of the authors' checkpoints."""

import torch
import torch.nn.functional as F
from torch import nn

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def conv(c_in, c_out, size, stride=1, dilation=1):
    size = (size, size) if isinstance(size, int) else size
    padding = tuple(dilation * (k - 1) // 2 for k in size)
    return nn.Conv2d(c_in, c_out, size, stride, padding, dilation, bias=False)


def cb(c_in, c_out, size, stride=1):
    return nn.Sequential(conv(c_in, c_out, size, stride), nn.BatchNorm2d(c_out))


def cbr(c_in, c_out, size, stride=1):
    return nn.Sequential(*cb(c_in, c_out, size, stride), nn.ReLU(inplace=True))


def scorer(c_in, hidden, classes):
    return nn.Sequential(*cbr(c_in, hidden, 3), nn.Dropout2d(0.1), nn.Conv2d(hidden, classes, 1))


def resized(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear", align_corners=True)


class SPM(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.conv1, self.bn1 = conv(c, c, (3, 1)), nn.BatchNorm2d(c)
        self.conv2, self.bn2 = conv(c, c, (1, 3)), nn.BatchNorm2d(c)
        self.conv3 = nn.Conv2d(c, c, 1)

    def forward(self, x):
        rows = self.bn1(self.conv1(x.mean(3, keepdim=True)))
        columns = self.bn2(self.conv2(x.mean(2, keepdim=True)))
        return x * self.conv3(F.relu(rows + columns)).sigmoid()


class MPM(nn.Module):
    def __init__(self, channels):
        super().__init__()
        c = channels // 4
        self.conv1_1, self.conv1_2 = cbr(channels, c, 1), cbr(channels, c, 1)
        self.conv2_0, self.conv2_1, self.conv2_2 = cb(c, c, 3), cb(c, c, 3), cb(c, c, 3)
        self.conv2_3, self.conv2_4 = cb(c, c, (1, 3)), cb(c, c, (3, 1))
        self.conv2_5, self.conv2_6 = cbr(c, c, 3), cbr(c, c, 3)
        self.conv3 = cb(2 * c, channels, 1)

    def forward(self, x):
        near, far = self.conv1_1(x), self.conv1_2(x)
        fine = resized(self.conv2_1(F.adaptive_avg_pool2d(near, 20)), x)
        coarse = resized(self.conv2_2(F.adaptive_avg_pool2d(near, 12)), x)
        near = self.conv2_5(F.relu(self.conv2_0(near) + fine + coarse))
        strips = self.conv2_3(far.mean(2, keepdim=True)) + self.conv2_4(far.mean(3, keepdim=True))
        return F.relu(x + self.conv3(torch.cat([near, self.conv2_6(F.relu(strips))], 1)))


class Block(nn.Module):
    def __init__(self, c_in, c, bottleneck, stride, first_dilation, dilation, with_spm):
        super().__init__()
        self.c_out = 4 * c if bottleneck else c
        if bottleneck:
            convs = conv(c_in, c, 1), conv(c, c, 3, stride, first_dilation), conv(c, 4 * c, 1)
        else:
            convs = conv(c_in, c, 3, stride, first_dilation), conv(c, c, 3, 1, dilation)
        for number, layer in enumerate(convs, 1):
            self.add_module(f"conv{number}", layer)
            self.add_module(f"bn{number}", nn.BatchNorm2d(layer.out_channels))
        self.bottleneck, self.spm = bottleneck, SPM(c) if with_spm else nn.Identity()
        reshapes = stride > 1 or c_in != self.c_out
        self.downsample = cb(c_in, self.c_out, 1, stride) if reshapes else nn.Identity()

    def forward(self, x):
        y = F.relu_(self.bn1(self.conv1(x)))
        if self.bottleneck:
            y = self.bn3(self.conv3(self.spm(F.relu_(self.bn2(self.conv2(y))))))
        else:
            y = self.bn2(self.conv2(self.spm(y)))
        return F.relu_(y + self.downsample(x))


class Backbone(nn.Module):
    def __init__(self, depth, deep_stem, width):
        super().__init__()
        bottleneck, channels = depth >= 50, 2 * width if deep_stem else width
        if deep_stem:
            self.conv1 = nn.Sequential(*cbr(3, width, 3, 2), *cbr(width, width, 3), conv(width, channels, 3))
        else:
            self.conv1 = conv(3, width, 7, 2)
        self.bn1 = nn.BatchNorm2d(channels)
        for stage, (count, stride, dilation) in enumerate(zip(BLOCKS[depth], (1, 2, 1, 1), (1, 1, 2, 4), strict=True)):
            firsts = [max(dilation // 2, 1)] + [dilation] * (count - 1)
            firsts = (4, 8, 16) if bottleneck and stage == 3 else firsts
            layer = nn.Sequential()
            for i, first in enumerate(firsts):
                with_spm = stage == 3 or i == count - 1
                layer.append(Block(channels, width << stage, bottleneck, 1 if i else stride, first, dilation, with_spm))
                channels = layer[-1].c_out
            self.add_module(f"layer{stage + 1}", layer)
        self.channels = channels

    def forward(self, x):
        x = F.max_pool2d(F.relu_(self.bn1(self.conv1(x))), 3, 2, 1)
        middle = self.layer3(self.layer2(self.layer1(x)))
        return middle, self.layer4(middle)


class SPNet(nn.Module):
    """`as_released` also does the authors' spare work: one more pass of the auxiliary head."""

    def __init__(self, depth=50, classes=150, deep_stem=True, width=64, as_released=False):
        super().__init__()
        self.pretrained, self.as_released = Backbone(depth, deep_stem, width), as_released
        w = self.pretrained.channels
        head = {
            "trans_layer": cbr(w, w // 2, 1),
            "strip_pool1": MPM(w // 2),
            "strip_pool2": MPM(w // 2),
            "score_layer": scorer(w // 2, w // 4, classes),
        }
        self.head = nn.ModuleDict(head)
        self.auxlayer = nn.ModuleDict({"conv5": scorer(w // 2, w // 8, classes)})

    def forward(self, images):
        middle, x = self.pretrained(images)
        for layer in self.head.values():
            x = layer(x)
        if self.as_released:
            resized(self.auxlayer.conv5(middle), images)
        if self.training:
            return resized(x, images), resized(self.auxlayer.conv5(middle), images)
        return resized(x, images)
