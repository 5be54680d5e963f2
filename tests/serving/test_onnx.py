import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers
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
        lambda self, logits, descriptors: honest(self, logits / 2, descriptors),
    )
    with pytest.raises(ValueError, match="differs from the model in its probabilities"):
        export_onnx(model, tmp_path / "m.onnx")
    monkeypatch.setattr(onnx_graph, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match="Use fewer"):
        export_onnx(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def transformer_run(shapes, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 2048, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, **sizes)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "vit")
    keys = {"prediction.draws": 2, "data.train_limit": 150}
    options = {"model": tmp_path / "vit", "size": 8, "epochs": 60, "review_budget": 0.2}
    return runs.train("photos", data=shapes, out=tmp_path / "run", set=keys, **options).path


def check_in_8_bits(run, out):
    assert "In 8 bits" in cli("export", run, "--int8", "--out", out).stdout
    model, session = load(run), onnxruntime.InferenceSession(out)
    assert any(own.data_type == onnx.TensorProto.INT8 for own in _constants(onnx.load(out).graph))
    pixels = runs.open(run).images("test")[0].expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    wanted = model.decide(list(pixels))
    probs, accept = session.run(["probs", "accept"], {"image": pixels})
    assert np.abs(probs - wanted.probs).mean() < 0.05
    assert accept.mean() == pytest.approx(wanted.accept.mean(), abs=0.15)
    np.testing.assert_allclose(session.run(["probs"], {"image": pixels[:1]})[0], probs[:1], 0, 1e-5)
    noise = np.random.default_rng(0).integers(0, 256, pixels[:20].shape, np.uint8)
    assert session.run(["unfamiliar"], {"image": noise})[0].all()


def _constants(graph):
    return (
        next(node for node in graph.node if node.op_type == "SequenceMap")
        .attribute[0]
        .g.initializer
    )


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
def test_in_8_bits_a_transformer_decides_alike_and_keeps_its_gate(transformer_run, tmp_path):
    check_in_8_bits(transformer_run, out := tmp_path / "m.onnx")
    assert out.stat().st_size < 0.6 * (transformer_run / "model.safetensors").stat().st_size


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
@pytest.mark.parametrize("made", ["svi-adaptive", "photos"], indirect=True)
def test_in_8_bits_a_resnet_decides_alike_and_keeps_its_gate(made, tmp_path):
    check_in_8_bits(made, tmp_path / "m.onnx")
