import itertools
from pathlib import Path

import numpy as np
import pytest

from bayes_avu import DriftMonitor, Prediction
from bayes_avu.posthoc.drift import _rank_evidence
from bayes_avu.upgrade import upgrade


class Camera:
    """Some classes always look stranger than others. Novelty's deviation over all is about 1."""

    def __init__(self, num_classes, seed, between=0.6):
        self.random, self.within = np.random.default_rng(seed), (1 - between**2) ** 0.5
        self.levels = self.random.normal(0, between, num_classes)

    def __call__(self, classes, shift=0.0):
        novelty = self.random.normal(self.levels[classes] + shift, self.within)
        return Prediction(np.eye(len(self.levels))[classes], novelty=novelty).outcomes

    def mixed(self, count, shift=0.0):
        return self(self.random.integers(len(self.levels), size=count), shift)


@pytest.mark.parametrize("scores", [np.arange(12.0), np.arange(12.0) // 3], ids=["plain", "tied"])
def test_over_all_arrangements_evidence_is_no_commoner_than_it_says(scores):
    classes, found = np.arange(12) % 2, []
    for evens, odds in itertools.product(*(itertools.combinations(range(6), n) for n in (3, 2))):
        new = np.isin(range(12), [2 * i for i in evens] + [2 * i + 1 for i in odds])
        found.append(_rank_evidence(scores, classes, new))
    falling = np.sort(found)[::-1]
    assert falling[0] > 2
    assert (np.arange(1, len(found) + 1) / len(found) <= np.exp(-falling)).all()


@pytest.mark.parametrize(("num_classes", "references"), [(3, 108), (10, 300), (40, 300)])
def test_a_tenth_from_a_new_class_raises_the_alarm(num_classes, references):
    for seed in range(4):
        camera = Camera(num_classes, seed)
        classes = np.append(np.arange(180) % num_classes, np.zeros(20, int))
        batch = camera(classes, np.repeat([0, 8], [180, 20]))
        assert DriftMonitor(camera.mixed(references)).update(batch)


@pytest.mark.parametrize("references", [0, 1, 3, 12])
def test_a_shift_is_seen_in_a_class_with_any_number_of_references(references):
    for seed in range(4):
        camera = Camera(5, seed)
        reference = camera(np.append(np.arange(200) % 4, np.full(references, 4)))
        assert not DriftMonitor(reference).update(camera(np.full(100, 4)))
        assert DriftMonitor(reference).update(camera(np.full(100, 4), 6))


def test_a_mild_shift_is_seen_with_more_classes_than_references():
    camera = Camera(500, 0)
    assert DriftMonitor(camera.mixed(200)).update(camera.mixed(100, 1.2))


def test_sorted_streams_keep_the_rate_with_few_references_a_class():
    alarms = 0
    for seed in range(30):
        camera = Camera(20, seed, between=0.9)
        monitor = DriftMonitor(camera.mixed(40), false_alarm=0.1)
        alarms += any(
            monitor.update(camera(part)) for part in np.arange(20).repeat(16).reshape(5, -1)
        )
    assert alarms <= 3


def test_one_wild_input_is_no_drift():
    camera = Camera(50, 0)
    assert not DriftMonitor(camera.mixed(50)).update(camera.mixed(16, 1e4 * np.eye(16)[0]))


def test_a_state_without_classes_or_batches_goes_on():
    camera = Camera(40, 0)
    camera.levels[0] = -3  # Inputs that were taken for this class would look strange.
    reference = camera(np.arange(100) % 40)
    (monitor := DriftMonitor(reference)).update(camera.mixed(127))
    state = monitor.state_dict() | {"recent_groups": [0] * 127}
    del state["batches"]
    upgrade(Path("monitor.json"), "monitor state", 2, {"monitor": state}, {})
    (monitor := DriftMonitor(reference)).load_state_dict(state)
    assert not monitor.update(camera.mixed(100))
    assert monitor.update(camera.mixed(100, 3))
    assert monitor.seen == 327
