"""A run's exported graph in ONNX Runtime, exact and in 8 bits, against `decide`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from timing import describe_machine, race

from bayes_avu import runs
from bayes_avu.data.sources import open_foreign
from bayes_avu.deploy.onnx_file import graph_inputs


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Or its idle threads would keep the cores busy during its rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3  # It warns that the input `drifted` has a default.
    return onnxruntime.InferenceSession(path, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, default=1000, help="of each set, for the shares")
    parser.add_argument("--foreign", action="append", default=[], help="a folder of strange images")
    options = parser.parse_args()
    run = runs.open(options.run)
    model = run.model
    test = run.split("test", options.images)
    images = graph_inputs(model, test.items).numpy()
    foreign = {
        Path(name).name: graph_inputs(model, open_foreign(name).sample(options.images).items)
        for name in options.foreign
    }
    describe_machine()
    sessions = {}
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("exact", "int8"):
            path = Path(scratch, f"{kind}.onnx")
            print(runs.export(run, out=path, int8=kind == "int8"))
            sessions[kind] = opened = session(path)
            label, accept = opened.run(["label", "accept"], {"image": images})
            wrong = label != test.labels
            print(
                f"  {len(images)} test images: {1 - wrong.mean():.1%} right, {accept.mean():.1%} "
                f"accepted, {wrong[accept].mean():.1%} of those wrong"
            )
            for name, pixels in foreign.items():
                (accept,) = opened.run(["accept"], {"image": pixels.numpy()})
                print(f"  {len(pixels)} of {name}: {accept.mean():.1%} accepted")
    for count, rounds in ((1, 30), (64, 5)):
        batch = np.resize(images, (count, *images.shape[1:]))
        contenders = {"decide": partial(model.decide, list(batch))}
        contenders |= {n: partial(s.run, None, {"image": batch}) for n, s in sessions.items()}
        race(f"{count} images", contenders, rounds)


if __name__ == "__main__":
    main()
