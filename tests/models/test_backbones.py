import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

from bayes_avu import BayesianClassifier, Preprocessing, fit_novelty, load, predict, save
from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.errors import DataWarning
from bayes_avu.models import ARCHITECTURES, head_of, resolve_backbone
from bayes_avu.models.backbones import TORCHVISION_MODELS, check_model_name
from bayes_avu.storage import MODEL_FORMAT
from benchmarks.backbones import FAMILIES, TOLERANCE, gap_to_library

TINY_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}


def write_timm(folder, name, **arguments):
    net = timm.create_model(name, num_classes=5, **arguments).eval()
    own = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.5] * 3, "crop_pct": 0.8}
    config = {
        "architecture": name,
        "num_classes": 5,
        "model_args": arguments,
        "pretrained_cfg": own,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_model(net, folder / "model.safetensors")
    return lambda x: net.forward_head(net.forward_features(x), pre_logits=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each folder, with the features that its own library computes."""
    root = tmp_path_factory.mktemp("backbones")
    vit = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, intermediate_size=8, **TINY_VIT)
    ).eval()
    dino = transformers.Dinov2Model(transformers.Dinov2Config(image_size=64, **TINY_VIT)).eval()
    resnet = transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ).eval()
    processors = {
        "vit": transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
        "dino": transformers.BitImageProcessor(
            size={"shortest_edge": 40},
            crop_size=32,
            image_mean=[0.1, 0.2, 0.3],
            image_std=[0.5] * 3,
        ),
        "resnet": transformers.ConvNextImageProcessor(size={"shortest_edge": 32}),
    }
    for name, model in {"vit": vit, "dino": dino, "resnet": resnet}.items():
        model.save_pretrained(root / name)
        processors[name].save_pretrained(root / name)

    def dino_features(x):
        tokens = dino(x).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    features = {
        "vit": lambda x: vit.vit(x).last_hidden_state[:, 0],
        "dino": dino_features,
        "resnet": lambda x: resnet(x).pooler_output.flatten(1),
        "timm-vit": write_timm(root / "timm-vit", "test_vit", img_size=32, depth=1),
        "timm-resnet": write_timm(root / "timm-resnet", "test_resnet"),
    }
    return {name: (root / name, own) for name, own in features.items()}


KINDS = ["vit", "dino", "resnet", "timm-vit", "timm-resnet"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_features_are_the_librarys_own_also_for_grey(kind, folders):
    folder, features = folders[kind]
    x = torch.randn(2, 1, 32, 32)
    net = resolve_backbone(str(folder), channels=1).build(3).eval()
    torch.testing.assert_close(net(x), head_of(net)(features(x.expand(2, 3, 32, 32))))


@pytest.mark.parametrize("kind", KINDS)
def test_at_another_size_it_trains_and_opens_again_without_its_folder(kind, folders, tmp_path):
    folder = shutil.copytree(folders[kind][0], tmp_path / "backbone")
    backbone, x = resolve_backbone(str(folder), size=48), torch.randn(4, 3, 48, 48)
    assert (backbone.preprocessing.size, backbone.pretrained) == (48, True)
    bnn = BayesianClassifier(backbone.build(3), dataset_size=4, moped_delta=0.1)
    bnn(x).square().sum().backward()
    assert all(mean.grad is not None for mean in bnn.means().values())
    before = predict(bnn, x, num_samples=2).logits
    save(tmp_path / "m", bnn)
    shutil.rmtree(folder)
    assert torch.equal(predict(load(tmp_path / "m"), x, num_samples=2).logits, before)
    assert not torch.equal(before[0], before[1])


def test_each_library_gives_its_own_preprocessing(folders):
    tinted = Preprocessing(32, (0.1, 0.2, 0.3), (0.5,) * 3, 0.8, interpolation="bicubic")
    imagenet = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    for name, expected in (
        (folders["dino"][0], replace(tinted, rounding="down")),
        (folders["timm-vit"][0], replace(tinted, rounding="even")),
        (folders["vit"][0], Preprocessing(32, (0.5,) * 3, (0.5,) * 3, 1.0, squash=True)),
        (
            "swin_t",
            Preprocessing(224, *imagenet, 224 / 232, interpolation="bicubic", rounding="even"),
        ),
        ("resnet18", Preprocessing(224, *imagenet, 0.875)),
    ):
        assert resolve_backbone(str(name)).preprocessing == expected
    assert resolve_backbone("swin_t").pretrained
    assert not resolve_backbone("resnet18").pretrained


def test_a_torchvision_model_takes_its_published_weights(monkeypatch, tmp_path):
    source, x = torchvision.models.shufflenet_v2_x0_5().eval(), torch.randn(2, 3, 32, 32)
    state, weights = source.state_dict(), torchvision.models.ShuffleNet_V2_X0_5_Weights
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: state)
    net = resolve_backbone("shufflenet_v2_x0_5", size=32).build(3).eval()
    source.fc = head_of(net)
    save(tmp_path / "m", net)
    torch.testing.assert_close(predict(load(tmp_path / "m"), x).logits[0], source(x))


def test_names_are_checked_without_torch(tmp_path):
    listed = set(torchvision.models.list_models(torchvision.models)) - set(ARCHITECTURES)
    assert set(TORCHVISION_MODELS) == listed
    for name, message in (
        ("convnext_tyni", "Did you mean convnext_tiny"),
        ("./nowhere", "no model folder"),
        (str(tmp_path), "no config.json"),
    ):
        with pytest.raises(ValueError, match=message):
            check_model_name(name)
    program = "import sys, bayes_avu.models.backbones; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_missing_extra_and_a_proxys_error_are_named(folders, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ValueError, match=r'pip install "bayes-avu\[timm\]"'):
        resolve_backbone(str(folders["timm-vit"][0]))

    def refuse(*_):
        raise RuntimeError("407 Proxy\nAuthentication Required")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(ValueError, match="cannot get 'a/b'.*407 Proxy Authentication"):
        resolve_backbone("a/b")


def test_a_mirrors_plain_404_means_that_the_model_lacks_the_file(monkeypatch, tmp_path):
    def not_found(*_, **__):
        cause = OSError("404")
        cause.response = SimpleNamespace(status_code=404)
        raise LocalEntryNotFoundError("not cached") from cause

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", not_found)
    with pytest.raises(ValueError, match="has no config.json"):
        resolve_backbone("a/b")


def edited(source, target, **keys):
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | keys))
    return str(target)


def test_no_code_runs_and_nothing_is_unpickled_for_a_folder(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    vit, timm_vit = folders["vit"][0], folders["timm-vit"][0]
    pointers = {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"},
        "attn_implementation": "no-such-attention",
        "transformers_weights": "adapter_model.bin",
    }
    name = edited(vit, tmp_path / "pointers", **pointers)
    (tmp_path / "pointers" / "own.py").write_text("raise SystemExit('ran')")
    assert head_of(resolve_backbone(name).build(2)).in_features == 8
    (tmp_path / "pointers" / "model.safetensors").rename(tmp_path / "pointers/pytorch_model.bin")
    for folder, message in (
        (name, "never opened"),
        (edited(vit, tmp_path / "own", model_type="own", **pointers), "never run"),
        (edited(vit, tmp_path / "deeper", num_hidden_layers=2), "is missing"),
        (edited(timm_vit, tmp_path / "file", model_args={"checkpoint_path": "a"}), "other files"),
        (edited(timm_vit, tmp_path / "dir", architecture=f"local-dir:{timm_vit}"), "has no"),
    ):
        with pytest.raises(ValueError, match=message):
            resolve_backbone(folder).build(2)


def test_a_model_file_cannot_ask_for_other_files_or_modules(folders, tmp_path):
    save(tmp_path / "m", resolve_backbone(str(folders["timm-resnet"][0])).build(2))
    tensors, header = read_tensors(tmp_path / "m", MODEL_FORMAT)
    (stock,) = header["architectures"]
    config = json.loads(stock["config"]) | {"arguments": {"checkpoint_path": "a.pth"}}
    for keys, message in (
        ({"config": json.dumps(config)}, "other files"),
        ({"library": "os"}, "os"),
    ):
        changed = header | {"architectures": [stock | keys]}
        write_tensors(tmp_path / "m", MODEL_FORMAT, tensors, changed)
        with pytest.raises(ValueError, match=message):
            load(tmp_path / "m")


# One for each way in which a family is read. benchmarks/backbones.py runs them all.
@pytest.mark.parametrize(
    "family",
    [
        "transformers/ViTForImageClassification",
        "transformers/DeiTForImageClassificationWithTeacher",
        "transformers/Dinov2ForImageClassification",
        "transformers/ResNetForImageClassification",
        "transformers/PoolFormerForImageClassification",
        "transformers/CLIPModel",
        "transformers/CLIPVisionModelWithProjection",
        "transformers/SiglipModel",
        "timm/test_resnet",
        "timm/test_efficientnet",
        "timm/deit_tiny_distilled_patch16_224",
        "torchvision/mnasnet0_5",
    ],
)
@torch.no_grad()
def test_from_pictures_to_logits_a_family_agrees_with_its_library(family, tmp_path):
    assert gap_to_library(FAMILIES[family](tmp_path), tmp_path)[0] < TOLERANCE


def test_torchvisions_published_vits_have_older_names(monkeypatch):
    def tiny(_, num_classes, image_size):
        return torchvision.models.VisionTransformer(image_size, 8, 1, 2, 8, 8, 0, 0, num_classes)

    monkeypatch.setattr(torchvision.models, "get_model", tiny)
    source, x = tiny("", 3, 16).eval(), torch.randn(2, 3, 16, 16)
    torch.nn.init.normal_(source.heads.head.weight)
    state = {
        name.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): tensor
        for name, tensor in source.state_dict().items()
    }
    net = resolve_backbone("vit_b_16", size=16, pretrained=state).build(3).eval()
    torch.testing.assert_close(net(x), source(x))


def test_preprocessing_is_read_wherever_it_is_kept_and_its_limits_are_named(folders, tmp_path):
    folder = shutil.copytree(folders["vit"][0], tmp_path / "vit")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    for content, mean in (({"image_processor": settings | {"image_mean": 0.25}}, 0.25), ({}, 0.5)):
        (folder / "processor_config.json").write_text(json.dumps(content))
        assert resolve_backbone(str(folder)).preprocessing.mean == (mean,) * 3
    for keys, words in (
        ({"resample": 0}, "a way of its own"),
        ({"size": {"height": 32, "width": 48}}, "not square"),
    ):
        (folder / "preprocessor_config.json").write_text(json.dumps(settings | keys))
        with pytest.warns(DataWarning, match=words):
            resolve_backbone(str(folder))


def test_our_resnets_take_the_preprocessing_of_published_weights(folders):
    timm_weights = f"local-dir:{folders['timm-resnet'][0]}"
    assert resolve_backbone("resnet18", pretrained=timm_weights).preprocessing.decoded_size == 40
    larger = resolve_backbone("resnet18", pretrained=timm_weights, size=224).preprocessing
    assert (larger.decoded_size, larger.mean) == (256, (0.1, 0.2, 0.3))
    second = resolve_backbone("resnet50", pretrained="IMAGENET1K_V2").preprocessing
    assert second.decoded_size == 232


def test_a_cached_model_opens_without_the_hub(folders, tmp_path, monkeypatch):
    (folder, features), x = folders["vit"], torch.randn(2, 3, 32, 32)
    home, commit = tmp_path / "models--a--b", "a" * 40
    snapshot = home / "snapshots" / commit
    source = transformers.ViTForImageClassification.from_pretrained(folder)
    source.save_pretrained(snapshot, max_shard_size=2000)
    shutil.copy(folder / "preprocessor_config.json", snapshot)
    assert not (snapshot / "model.safetensors").exists()
    (home / "refs").mkdir()
    (home / "refs" / "v1").write_text(commit)
    asked = []

    def unreachable(repository, filename, revision):
        asked.append((repository, filename, revision))
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    backbone = resolve_backbone("hf-hub:a/b@v1")
    torch.testing.assert_close(backbone.build(3).eval().body(x), features(x))
    assert asked == []
    (snapshot / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match="cannot get"):
        backbone.build(3)
    assert asked == [("a/b", "model.safetensors", "v1")]


def rewrite_file(path, pairs, **header_keys):
    """As a release of transformers with other names for its layers would have written it."""

    def renamed(text):
        for new, old in pairs.items():
            text = text.replace(new, old)
        return text

    tensors, header = read_tensors(path, MODEL_FORMAT)
    kept = {"checkpoint_names": {renamed(k): v for k, v in header["checkpoint_names"].items()}}
    header = json.loads(renamed(json.dumps(header))) | kept | header_keys
    write_tensors(path, MODEL_FORMAT, {renamed(k): t for k, t in tensors.items()}, header)


@pytest.mark.parametrize(
    ("pairs", "recorded"),
    [
        ({"vit.layers": "vit.encoder.layer", "q_proj": "attention.query"}, False),
        ({"vit.layers": "vit.blocks", "layernorm_before": "norm1"}, True),
    ],
    ids=["the checkpoints' names", "names that the loader never knew"],
)
def test_a_model_answers_alike_after_its_library_renames_layers(pairs, recorded, folders, tmp_path):
    bnn = BayesianClassifier(resolve_backbone(str(folders["vit"][0])).build(3), dataset_size=9)
    for scale in bnn.raw_scales:
        scale.data = torch.randn_like(scale) - 3
    bnn.novelty = fit_novelty(bnn, x := torch.randn(12, 3, 32, 32))
    save(path := tmp_path / "m", bnn)
    bnn = load(path)
    rewrite_file(path, pairs, **{} if recorded else {"checkpoint_names": {}})
    # The draws of that release were seeded by its names.
    old_names = read_tensors(path, MODEL_FORMAT).header["posterior"]["names"]
    bnn.noise_names = dict(zip(bnn.bayesian_names, old_names, strict=True))
    assert old_names != list(bnn.bayesian_names)
    wanted = predict(bnn, x, num_samples=2)
    save(tmp_path / "again", load(path))
    for found in (predict(load(file), x, num_samples=2) for file in (path, tmp_path / "again")):
        torch.testing.assert_close(found.logits, wanted.logits)
        torch.testing.assert_close(found.novelty, wanted.novelty)


def test_a_model_that_cannot_be_read_names_the_release_that_saved_it(folders, tmp_path):
    save(tmp_path / "m", resolve_backbone(str(folders["vit"][0])).build(3))
    rewrite_file(tmp_path / "m", {"vit.layers": "vit.blocks"}, checkpoint_names={})
    with pytest.raises(ValueError, match=f"install transformers=={transformers.__version__}"):
        load(tmp_path / "m")
