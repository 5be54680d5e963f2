"""Accuracy on a frozen backbone's features, with the central crop and with the whole picture."""

import argparse

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayes_avu import Preprocessing, read_images

REPEATS = 3


@torch.inference_mode()
def correct(backbone: torch.nn.Module, data: str, preprocessing: Preprocessing) -> np.ndarray:
    """`[image]`: the share of repeated 5-fold splits in which a logistic head gets it right."""
    images = read_images(data, preprocessing)["train"]
    features = torch.cat([backbone(preprocessing(batch)) for batch in images.pixels.split(16)])
    head, labels = make_pipeline(StandardScaler(), LogisticRegression()), images.labels.numpy()
    folds = (StratifiedKFold(5, shuffle=True, random_state=seed) for seed in range(REPEATS))
    answers = [cross_val_predict(head, features.numpy(), labels, cv=cv) for cv in folds]
    return (np.array(answers) == labels).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of photos that are not square")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    arguments = parser.parse_args()
    backbone = timm.create_model(f"hf-hub:{arguments.model}", pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(backbone)
    cropping = Preprocessing(
        config["input_size"][-1],
        config["mean"],
        config["std"],
        config["crop_pct"],
        interpolation=config["interpolation"],
    )
    crop, whole = (correct(backbone, arguments.data, way) for way in (cropping, cropping.whole()))
    gain = 100 * (whole - crop)
    print(f"{len(gain)} images. Central crop {crop.mean():.1%}, whole picture {whole.mean():.1%}")
    print(f"Gain {gain.mean():+.1f} ± {1.96 * gain.std() / len(gain) ** 0.5:.1f} points (95%)")


if __name__ == "__main__":
    main()
