"""The ResNets of He et al. (2016): those for small images, and torchvision's for large ones."""

import torchvision
from torch import Tensor, nn
from torch.nn.functional import pad


def _convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


class _Block(nn.Module):
    def __init__(self, in_channels: int, channels: int, dropout: float) -> None:
        super().__init__()
        self.added_channels = channels - in_channels
        self.conv1 = _convolution(in_channels, channels, stride=2 if self.added_channels else 1)
        self.bn1 = nn.BatchNorm2d(channels)
        self.dropout = nn.Dropout2d(dropout) if dropout else nn.Identity()
        self.conv2 = _convolution(channels, channels)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.dropout(self.bn1(self.conv1(x)).relu_())))
        if self.added_channels:
            half = self.added_channels // 2
            x = pad(x[:, :, ::2, ::2], (0, 0, 0, 0, half, half))
        return residual.add_(x).relu_()


def _stage(in_channels: int, channels: int, blocks: int, dropout: float) -> nn.Sequential:
    inputs = [in_channels] + [channels] * (blocks - 1)
    return nn.Sequential(*(_Block(width, channels, dropout) for width in inputs))


class CifarResNet(nn.Module):
    """`[example, channel, height, width]` images of any size to `[example, class]` logits.

    Its shortcuts have no weights.

    Args:
        depth: 6n + 2, for n blocks in each of the three stages.
        dropout: The share of channels dropped between each block's two convolutions.
    """

    def __init__(
        self, depth: int, num_classes: int = 10, in_channels: int = 3, dropout: float = 0.0
    ) -> None:
        super().__init__()
        blocks, remainder = divmod(depth - 2, 6)
        if remainder or blocks < 1:
            raise ValueError(f"depth must be 6n + 2, such as 8, 20 or 56; got {depth}")
        self.conv1 = _convolution(in_channels, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks, dropout)
        self.layer2 = _stage(16, 32, blocks, dropout)
        self.layer3 = _stage(32, 64, blocks, dropout)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def resnet(name: str, num_classes: int, in_channels: int, dropout: float) -> nn.Module:
    if name not in torchvision.models.list_models():
        return CifarResNet(int(name.removeprefix("resnet")), num_classes, in_channels, dropout)
    net = torchvision.models.get_model(name, num_classes=num_classes)
    if in_channels != 3:
        net.conv1 = nn.Conv2d(in_channels, 64, 7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
    if dropout:
        for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
            stage.append(nn.Dropout2d(dropout))
    return net
