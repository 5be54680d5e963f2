"""Draw every corruption at every level on one image, to check them by eye."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from bayes_avu.data.corruptions import corrupt
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.images import as_tensor
from bayes_avu.data.names import CORRUPTIONS, LEVELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--channels", type=int, choices=(1, 3), default=3)
    parser.add_argument("--out", type=Path, default="contact-sheet.png")
    arguments = parser.parse_args()

    image = as_tensor(decode_many([arguments.image], arguments.channels, arguments.size)[0])
    figure = Figure((18, 7), layout="constrained")
    grid = figure.subplots(len(LEVELS) + 1, len(CORRUPTIONS))
    for name, column in zip(CORRUPTIONS, grid.T, strict=True):
        column[0].set_title(name, fontsize=8)
        for level, axes in enumerate(column):
            shown = corrupt(image, name, level) if level else image
            axes.imshow(shown[0].permute(1, 2, 0), cmap="gray", vmin=0, vmax=255)
            axes.set_axis_off()
    figure.savefig(arguments.out)


if __name__ == "__main__":
    main()
