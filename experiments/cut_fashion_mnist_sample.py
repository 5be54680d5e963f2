"""Cut the demo's sample from Debian's `dataset-fashion-mnist` package."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

SAMPLE_FILE = Path(__file__).parents[1] / "bayes_avu" / "data" / "sample" / "fashion-mnist.npz"
IMAGES_PER_CLASS = {"train": 850, "test": 200}


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=SAMPLE_FILE)
    arguments = parser.parse_args()

    arrays: dict = {"class_names": np.array(FashionMNIST.classes)}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images = read_idx(arguments.source / f"{prefix}-images-idx3-ubyte.gz", 16)
        labels = read_idx(arguments.source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        firsts = [np.flatnonzero(labels == label)[: IMAGES_PER_CLASS[split]] for label in range(10)]
        chosen = np.sort(np.concatenate(firsts))
        arrays[f"{split}_images"] = images.reshape(-1, 28, 28)[chosen]
        arrays[f"{split}_labels"] = labels[chosen]
    np.savez_compressed(arguments.out, **arrays)
    print(f"Wrote {arguments.out}: {arguments.out.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
