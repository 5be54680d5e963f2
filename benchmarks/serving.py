"""A run's exported graph in ONNX Runtime, against `decide`; and what 8-bit weights would give."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from timing import describe_machine, race

from bayes_avu import export_onnx, runs


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Or its idle threads would keep the cores busy during its rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def quantise(source: Path, target: Path) -> None:
    """Constants are folded first, or most weights would not be recognised as such."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    quantize_dynamic(target, target, ["Conv", "MatMul"], extra_options={"EnableSubgraph": True})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, default=256, help="for accuracy")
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
        export_onnx(model, paths["float"], images=images)
        quantise(*paths.values())
        sessions = {name: session(path) for name, path in paths.items()}
        for name, own in sessions.items():
            parts = [
                own.run(["label", "unfamiliar"], {"image": part})
                for part in np.array_split(images, 16)
            ]
            label, unfamiliar = np.concatenate(parts, 1)
            print(
                f"{name}: {paths[name].stat().st_size / 1e6:.1f} MB; of {len(images)} images "
                f"{(label == labels.numpy()).mean():.1%} right, {unfamiliar.mean():.1%} unfamiliar"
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
