"""The trunk of ResNet-18 (He et al., CVPR 2016), so that the base install needs no torchvision."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            _conv(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3, 1)
        )
        self.skip = nn.Identity() if stride == 1 else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.skip(x))


def resnet18(shape: Sequence[int]) -> tuple[nn.Module, int]:
    layers = [_conv(shape[0], 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    width = 64
    for stage in (64, 128, 256, 512):
        layers += [_Residual(width, stage), _Residual(stage, stage)]
        width = stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), width
