"""A run's exported graph in ONNX Runtime, against `decide`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from timing import describe_machine, race

from bayes_avu import export_onnx, runs


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Or its idle threads would keep the cores busy during its rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    options = parser.parse_args()
    run = runs.open(options.run)
    model, (pixels, _) = run.model, run.images("test", 64)
    margin = model.preprocessing.decoded_size - model.preprocessing.size  # It is cropped away.
    sides = (margin // 2, margin - margin // 2)
    images = pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    images = np.pad(images, ((0, 0), sides, sides, (0, 0)))
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        export_onnx(model, path := Path(scratch, "model.onnx"), images=images)
        print(f"{path.stat().st_size / 1e6:.1f} MB")
        graph = session(path)
    for count, rounds in ((1, 30), (64, 5)):
        batch = np.resize(images, (count, *images.shape[1:]))
        contenders = {
            "decide": partial(model.decide, list(batch)),
            "ONNX Runtime": partial(graph.run, None, {"image": batch}),
        }
        race(f"{count} images", contenders, rounds)


if __name__ == "__main__":
    main()
