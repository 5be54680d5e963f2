import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import TINY, cli

from bayes_avu import export_onnx, load, runs
from bayes_avu.serving import onnx_graph
from bayes_avu.serving.onnx_parts import Decider

SERVER = """
import json, sys
sys.modules["torch"] = sys.modules["bayes_avu"] = None
import numpy as np, onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
facts = session.get_modelmeta().custom_metadata_map
size, kernel = (int(facts["size"]),) * 2, Image.Resampling[facts["interpolation"].upper()]
pixels = np.stack([ImageOps.fit(Image.open(p).convert("RGB"), size, kernel) for p in sys.argv[2:]])
parts = [session.run(None, {"image": part}) for part in (pixels[:1], pixels[1:])]
outputs = zip(session.get_outputs(), *parts)
print(json.dumps({o.name: np.concatenate(own).tolist() for o, *own in outputs} | facts))
"""


@pytest.fixture
def made(request, all_runs, frozen_run, tmp_path):
    if request.param == "photos":
        return frozen_run.path
    if request.param == "grey, by class":
        keys = TINY | {"data.validation": 0.5, "calibration.review_budget": None}
        rule = {"max_risk": 0.3, "per_class": ["0", "3"], "method": "vanilla"}
        return runs.train(data="digits", out=tmp_path / "run", set=keys, **rule).path
    parent = all_runs[runs.METHODS[request.param].trained_as]
    return runs.train(from_=parent, method=request.param, out=tmp_path / "run").path


@pytest.mark.parametrize(
    "made", ["svi-adaptive", "dropout", "ensemble", "photos", "grey, by class"], indirect=True
)
def test_the_graph_decides_as_the_model_does_without_torch(made, photos, tmp_path):
    assert cli("export", made, "--out", tmp_path / "m.onnx").exit_code == 0
    paths, model = sorted(photos.glob("*/*")), load(made)
    for index, own in enumerate(runs.open(made).images("test", 30)[0]):
        paths.append(tmp_path / f"{index}.png")
        Image.fromarray(own.permute(1, 2, 0).squeeze().numpy()).save(paths[-1])
    command = [sys.executable, "-c", SERVER, tmp_path / "m.onnx", *paths]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    wanted = model.decide(paths)
    for name in ("probs", "confidence", "entropy", "novelty"):
        np.testing.assert_allclose(found[name], getattr(wanted, name), atol=1e-3, rtol=1e-3)
    np.testing.assert_allclose(
        found["mutual_information"], np.nan_to_num(wanted.mutual_information), atol=1e-3
    )
    assert found["accept"] == wanted.accept.tolist()
    assert 0 < wanted.accept.mean() < 1
    assert [json.loads(found["class_names"])[i] for i in found["label"]] == wanted.label.tolist()
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


def test_a_graph_that_differs_or_is_too_large_is_not_written(all_runs, tmp_path, monkeypatch):
    model, honest = load(all_runs["vanilla"]), Decider.forward
    monkeypatch.setattr(
        Decider,
        "forward",
        lambda self, logits, layer_novelty: honest(self, logits / 2, layer_novelty),
    )
    with pytest.raises(ValueError, match="differs from the model in its probabilities"):
        export_onnx(model, tmp_path / "m.onnx")
    monkeypatch.setattr(onnx_graph, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match="Use fewer"):
        export_onnx(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
