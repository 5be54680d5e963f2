"""A run's exported graph in ONNX Runtime, against `decide`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from timing import describe_machine, race

from bayes_avu import runs
from bayes_avu.workflow.exporting import export_run


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Or its idle threads would keep the cores busy during its rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, default=256, help="for accuracy")
    parser.add_argument("--int8", action="store_true")
    options = parser.parse_args()
    run = runs.open(options.run)
    model, (pixels, labels) = run.model, run.images("test", options.images)
    margin = model.preprocessing.decoded_size - model.preprocessing.size  # It is cropped away.
    sides = (margin // 2, margin - margin // 2)
    images = pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    images = np.pad(images, ((0, 0), sides, sides, (0, 0)))
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, f"{name}.onnx") for name in ("float", "int8")}
        if not options.int8:
            del paths["int8"]
        for name, path in paths.items():
            print(export_run(options.run, path, int8=name == "int8"))
        sessions = {name: session(path) for name, path in paths.items()}
        for name, own in sessions.items():
            parts = [
                own.run(["label", "unfamiliar", "accept"], {"image": part})
                for part in np.array_split(images, 16)
            ]
            label, unfamiliar, accept = np.concatenate(parts, 1)
            print(
                f"{name}: {paths[name].stat().st_size / 1e6:.1f} MB; of {len(images)} images "
                f"{(label == labels.numpy()).mean():.1%} right, "
                f"{unfamiliar.mean():.1%} unfamiliar, {accept.mean():.1%} accepted, "
                f"{(label != labels.numpy())[accept > 0].mean():.1%} of those wrong"
            )
    for count, rounds in ((1, 30), (64, 5)):
        batch = np.resize(images, (count, *images.shape[1:]))
        contenders = {"decide": partial(model.decide, list(batch))}
        contenders |= {
            f"ONNX Runtime, {name}": partial(own.run, None, {"image": batch})
            for name, own in sessions.items()
        }
        race(f"{count} images", contenders, rounds)


if __name__ == "__main__":
    main()
