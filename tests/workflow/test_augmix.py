import math
from unittest.mock import patch

import pytest
import torch
from scipy.spatial.distance import jensenshannon

from bayes_avu import load, runs
from bayes_avu._support.seeding import weights_digest
from bayes_avu.data.augmentation import Augmentation
from bayes_avu.runs import Run
from bayes_avu.workflow.training.trainer import disagreement


def test_disagreement_is_the_jensen_shannon_divergence_of_each_images_views():
    assert disagreement(50 * torch.eye(3)[None]).item() == pytest.approx(math.log(3))
    same = torch.randn(2, 5, 4).repeat(1, 3, 1)
    assert disagreement(same).item() == pytest.approx(0, abs=1e-6)
    # Where the third view is the mean of the others, it is two thirds of theirs.
    p, q = torch.randn(2, 4).softmax(-1)
    views = torch.stack([p, q, (p + q) / 2]).log()[None]
    assert disagreement(views).item() == pytest.approx(2 / 3 * jensenshannon(p, q) ** 2, abs=1e-6)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_batch_is_followed_by_two_other_views_that_the_seed_decides(channels):
    images = torch.randint(256, (6, channels, 12, 12), dtype=torch.uint8)
    augment, state = Augmentation(12, crop=False, flip=False, augmix=True), torch.get_rng_state()
    views, again, other = (augment(images, torch.Generator().manual_seed(s)) for s in (0, 0, 1))
    plain, first, second = views.split(6)
    assert torch.equal(plain, images / 255)
    assert torch.equal(views, again)
    assert not any(map(torch.equal, (first, first, views), (plain, second, other)))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("method", ["vanilla", "svi"])
def test_the_consistency_loss_shapes_the_weights_and_a_run_resumes_exactly(tiny, tmp_path, method):
    def weights(name, consistency, interrupted=False):
        keys = {"augmentation__augmix": True, "augmentation__consistency": consistency}
        recipe = tiny(method=method, training__epochs=2, data__train_limit=60, **keys)
        if interrupted:
            stop = patch.object(Run, "write_history", side_effect=KeyboardInterrupt)
            with stop, pytest.raises(KeyboardInterrupt):
                runs.train(set=recipe, out=tmp_path / name, device="cpu")
        runs.train(set=recipe, out=tmp_path / name, device="cpu")
        return weights_digest(load(tmp_path / name))

    assert weights("whole", 3) == weights("resumed", 3, interrupted=True) != weights("without", 0)
