import json
import math
import re
import subprocess
import sys
from io import BytesIO

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import ExifTags, Image, ImageOps
from support import ROOT, TINY, calibrated, cli
from torch import nn

from bayes_avu import (
    BayesianClassifier,
    Ensemble,
    Preprocessing,
    export_onnx,
    fit_deferral,
    load,
    predict,
    runs,
)
from bayes_avu.core.choices import VIEWS
from bayes_avu.deploy import onnx_graph
from bayes_avu.deploy.onnx_file import Decider, OneDraw, _metadata, graph_inputs

SERVER = """
import json, sys
sys.modules["torch"] = sys.modules["bayes_avu"] = None
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
pixels, facts = np.load(sys.argv[2]), session.get_modelmeta().custom_metadata_map
parts = [session.run(None, {"image": part}) for part in (pixels[:1], pixels[1:])]
outputs = zip(session.get_outputs(), *parts)
print(json.dumps({o.name: np.concatenate(each).tolist() for o, *each in outputs} | facts))
"""


def documented_resizing(facts):
    """The function `pixels_of` of the manual's client."""
    pages = (path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    (source,) = re.findall(r"^def pixels_of.*?(?=^\S)", "".join(pages), re.DOTALL | re.MULTILINE)
    names = {"np": np, "math": math, "json": json, "Image": Image, "ImageOps": ImageOps}
    exec(source, names)
    return lambda path: names["pixels_of"](Image.open(BytesIO(path.read_bytes())), facts)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"squash": True}, {"rounding": "down"}, {"rounding": "even", "value_range": (0, 4095)}],
)
def test_the_documented_client_sees_what_decide_sees_or_refuses(channels, options, tmp_path):
    model = Ensemble([nn.Identity()])
    model.preprocessing = Preprocessing(8, (0,) * channels, (1,) * channels, 8 / 11, **options)
    model.deferral = fit_deferral(calibrated(20), review_budget=0.5)
    pixels_of = documented_resizing(_metadata(model))
    values = np.random.default_rng(0).integers(0, 256, (23, 38, 4), np.uint8)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for name, picture, saving in (
        ("colour.png", Image.fromarray(values[..., :3]), {}),
        ("alpha.png", Image.fromarray(values), {}),
        ("palette.png", Image.fromarray(values[..., :3]).quantize(8), {"transparency": 0}),
        ("turned.jpg", Image.fromarray(values[..., :3]), {"exif": turned}),
        ("deep.png", Image.fromarray(values[..., 0] * np.uint16(201)), {}),
        ("float.tiff", Image.fromarray(values[..., 0] / np.float32(255)), {}),
    ):
        picture.save(path := tmp_path / name, **saving)
        if name == "float.tiff" or ("value_range" in options and name != "deep.png"):
            with pytest.raises(ValueError, match="8 bits"):
                pixels_of(path)
        else:
            np.testing.assert_array_equal(pixels_of(path), graph_inputs(model, [path])[0], name)


@pytest.fixture
def made(request, all_runs, tmp_path):
    if request.param == "grey ensemble, by class":
        keys = TINY | {"data.validation": 0.5, "calibration.review_budget": None}
        rule = {"max_risk": 0.4, "per_class": ["0", "3"], "method": "ensemble"}
        return runs.train(data="digits", out=tmp_path / "run", set=keys, **rule).path
    parent = all_runs[runs.METHODS[request.param].trained_as]
    return runs.train(from_=parent, method=request.param, out=tmp_path / "run").path


@pytest.mark.parametrize(
    "made", ["svi-adaptive", "dropout", "grey ensemble, by class"], indirect=True
)
def test_the_graph_decides_as_the_model_does_without_torch(made, photos, tmp_path):
    assert cli("export", made, "--out", tmp_path / "m.onnx").exit_code == 0
    paths, model = sorted(photos.glob("*/*")), load(made)
    for index, image in enumerate(runs.open(made).images("test", 30)[0]):
        paths.append(tmp_path / f"{index}.png")
        Image.fromarray(image.permute(1, 2, 0).squeeze().numpy()).save(paths[-1])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    pixels_of = documented_resizing(session.get_modelmeta().custom_metadata_map)
    np.save(tmp_path / "pixels.npy", pixels := np.stack([pixels_of(path) for path in paths]))
    command = [sys.executable, "-c", SERVER, tmp_path / "m.onnx", tmp_path / "pixels.npy"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    wanted = model.decide(paths, drifted=False)
    for name in ("probs", "confidence", "entropy", "novelty"):
        np.testing.assert_allclose(found[name], getattr(wanted, name), atol=1e-3, rtol=1e-3)
    np.testing.assert_allclose(
        found["mutual_information"], np.nan_to_num(wanted.mutual_information), atol=1e-3
    )
    assert found["accept"] == wanted.accept.tolist()
    assert 0 < wanted.accept.mean() < 1
    assert [json.loads(found["class_names"])[i] for i in found["label"]] == wanted.label.tolist()
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
    assert ("deferred_for_drift" in found) == bool(model.deferral.cautious_thresholds)
    if model.deferral.cautious_thresholds:
        (accept,) = session.run(["accept"], {"image": pixels, "drifted": np.array(True)})
        assert accept.tolist() == model.decide(paths, drifted=True).accept.tolist()


def test_composite_activations_export_and_a_frozen_backbone_runs_once_for_each_view():
    layers = [nn.Conv2d(3, 4, 3), nn.Hardswish(), nn.Conv2d(4, 4, 3), nn.Mish(), nn.Flatten()]
    net = nn.Sequential(*layers, nn.Linear(64, 3))
    bnn = BayesianClassifier(net, dataset_size=8, init_scale=0.1, select=["5"])
    bnn.sampling = bnn.sampling.but(num_samples=6, views=tuple(VIEWS)[-2:])
    bnn.preprocessing = Preprocessing(8, (0.5,) * 3, (0.2,) * 3)
    bnn.deferral = fit_deferral(calibrated(20), review_budget=0.5)
    graph = onnx_graph.draws_graph(OneDraw(bnn))
    assert [node.op_type for node in graph.graph.node].count("Conv") == 2 * 3
    pixels = torch.randint(256, (5, 8, 8, 3), dtype=torch.uint8)
    found = onnx_graph.runner(onnx_graph.in_chunks(graph, 2))(pixels)["logits"]
    wanted = predict(bnn, bnn.preprocessing(pixels.movedim(-1, 1))).logits
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_graph_that_differs_or_is_too_large_is_not_written(tmp_path, monkeypatch):
    model, honest = Ensemble([nn.Sequential(nn.Flatten(), nn.Linear(192, 3))]), Decider.forward
    model.preprocessing = Preprocessing(8, (0.5,) * 3, (0.2,) * 3)
    model.deferral = fit_deferral(calibrated(20), review_budget=0.5)
    monkeypatch.setattr(
        Decider,
        "forward",
        lambda self, logits, drifted=None: honest(self, logits / 2, None, drifted),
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
    keys = {"prediction.draws": 2, "data.train_limit": 150, "data.folds": 2}
    options = {"model": tmp_path / "vit", "size": 8, "epochs": 60, "review_budget": 0.2}
    return runs.train("photos", data=shapes, out=tmp_path / "run", set=keys, **options).path


def check_in_8_bits(run, out):
    assert "In 8 bits" in cli("export", run, "--int8", "--out", out).stdout
    model, session = load(run), onnxruntime.InferenceSession(out)
    rounded = [t for t in _constants(onnx.load(out).graph) if t.data_type == onnx.TensorProto.INT8]
    # Two products with 255 must fit in 16 bits, or a CPU without VNNI saturates.
    assert 32 < max(np.abs(onnx.numpy_helper.to_array(t).astype(int)).max() for t in rounded) <= 64
    pixels = runs.open(run).images("test")[0].expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    wanted = model.decide(list(pixels), drifted=False)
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
@pytest.mark.parametrize("made", ["svi-adaptive"], indirect=True)
def test_in_8_bits_a_resnet_decides_alike_and_keeps_its_gate(made, tmp_path):
    check_in_8_bits(made, tmp_path / "m.onnx")
