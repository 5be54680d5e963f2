"""A checkpoint that is already trained on the classes keeps its last layer, in the right order."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_model
from support import write_folder

from bayes_avu import runs
from bayes_avu.errors import DataWarning
from bayes_avu.models import resnet8, resolve_backbone
from bayes_avu.workflow.training.network import _outputs_by_answers, _outputs_by_name

pytestmark = pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
COLOURS = ["red", "green", "blue"]
UNTRAINED = {"method": "temp-scaling", "epochs": 0, "review_budget": 0.1}


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Wide pictures in a folder for each colour, and the same as a list in COLOURS' order."""
    noise = np.random.default_rng(0).integers(0, 60, (90, 8, 13, 3))
    pictures = [(each + 150 * np.eye(3)[i % 3]).astype(np.uint8) for i, each in enumerate(noise)]
    files = {f"{COLOURS[i % 3]}/{i}.png": picture for i, picture in enumerate(pictures)}
    return write_folder(tmp_path_factory.mktemp("tinted"), files), pictures


def write_vit(folder, labels):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.ViTConfig(
        image_size=8, num_hidden_layers=1, id2label=dict(enumerate(labels)), **sizes
    )
    net = transformers.ViTForImageClassification(config).eval()
    torch.nn.init.normal_(net.classifier.weight)
    net.save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 11}, crop_size=8).save_pretrained(folder)
    return net


def test_named_outputs_are_kept_with_the_librarys_preprocessing(tinted, tmp_path):
    net = write_vit(tmp_path / "vit", ["Red", "other", "Green", "Blue"])
    run = runs.train(data=tinted[0], model=tmp_path / "vit", out=tmp_path / "run", **UNTRAINED)
    assert run.model.preprocessing == resolve_backbone(str(tmp_path / "vit")).preprocessing
    x = torch.randn(4, 3, 8, 8)
    torch.testing.assert_close(run.model.mean_network()(x), net(x).logits[:, [3, 2, 0]])


def test_a_new_last_layer_that_is_never_trained_is_named(tinted, tmp_path):
    write_vit(tmp_path / "vit", ["cat", "dog"])
    with pytest.warns(DataWarning, match="new last layer"):
        run = runs.train(data=tinted[0], model=tmp_path / "vit", out=tmp_path / "run", **UNTRAINED)
    assert run.model.preprocessing.squash


def test_the_training_images_show_the_order_of_unnamed_outputs(tinted, tmp_path):
    net, (folder, pictures) = resnet8(3).eval(), tinted
    x = resolve_backbone("resnet8", size=8).preprocessing(
        torch.tensor(np.array(pictures)).movedim(3, 1)
    )
    layer, net.linear = net.linear, torch.nn.Identity()
    with torch.no_grad():  # The nearest class mean
        means = net(x).unflatten(0, (-1, 3)).mean(0)
        layer.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    net.linear = layer
    save_model(net.to(memory_format=torch.contiguous_format), weights := tmp_path / "w.safetensors")
    options = {"model": "resnet8", "size": 8, "pretrained": weights} | UNTRAINED
    with pytest.warns(DataWarning, match="another order"):
        model = runs.train(data=folder, out=tmp_path / "run", **options).model
    assert model.decide(pictures).label.tolist() == COLOURS * 30


def test_numbered_classes_follow_the_images_and_not_a_guess():
    names = sorted(map(str, range(12)))
    by_number = list(map(int, names))
    with pytest.warns(DataWarning, match="'10' is its output 10"):
        assert _outputs_by_answers(np.eye(12)[by_number], names, True) == by_number
    assert _outputs_by_answers(np.eye(12), names, True) == list(range(12))


def test_chance_reorders_nothing_and_an_unrelated_layer_is_named():
    twins = np.array([[20, 0, 0], [0, 9, 11], [0, 11, 9]])
    assert _outputs_by_answers(twins, "abc", False) == [0, 1, 2]
    with pytest.warns(DataWarning, match="other classes"):
        assert _outputs_by_answers(np.ones((3, 3)), "abc", True) == [0, 1, 2]


def test_names_match_as_people_respell_them_but_never_ambiguously():
    assert _outputs_by_name(["Sea_lion", "a", "A"], ["sea lion", "A"]) is None
    assert _outputs_by_name(["Sea_lion", "a", "A"], ["A", "a"]) == [2, 1]
    assert _outputs_by_name(["Sea_lion", "Cat"], ["cat", "sea lion"]) == [1, 0]
