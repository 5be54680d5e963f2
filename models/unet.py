"""A small U-Net (Ronneberger et al. 2015), for segmentation."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d


def _block(in_channels: int, channels: int) -> nn.Sequential:
    block = nn.Sequential()
    for inputs in (in_channels, channels):
        convolution = nn.Conv2d(inputs, channels, 3, padding=1, bias=False)
        block.extend([convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
    return block


class UNet(nn.Module):
    """`[image, channel, height, width]` of any size to `[image, class, height, width]` logits.

    Args:
        width: The channels at full size. Each of `depth` levels halves the size and doubles them.
    """

    def __init__(
        self, num_classes: int = 2, *, in_channels: int = 3, width: int = 8, depth: int = 2
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([in_channels, *widths]))
        self.up = nn.ModuleList(_block(3 * channels, channels) for channels in widths[-2::-1])
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped = [self.down[0](x)]
        for block in list(self.down)[1:]:
            skipped.append(block(max_pool2d(skipped[-1], 2, ceil_mode=True)))
        x = skipped.pop()
        for block in self.up:
            skip = skipped.pop()
            x = block(torch.cat([interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)
