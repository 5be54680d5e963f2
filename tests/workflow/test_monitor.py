import shutil

import numpy as np
from support import write_folder

from bayes_avu import runs


def test_a_reviewed_group_counts_once_over_all_calls(all_runs, tmp_path):
    run = runs.open(all_runs["vanilla"])
    pixels = run.images("deferral")[0].permute(0, 2, 3, 1).numpy()
    answers = run.model.decide(list(pixels), drifted=False)
    rows = np.flatnonzero(answers.accept)[:12]
    images = write_folder(tmp_path / "images", {f"{row}.png": pixels[row] for row in rows})
    options = {"state": tmp_path / "state.json", "out": tmp_path / "plot.png"}
    for part in (rows[:6], rows[6:]):
        lines = [f"{row}.png,{answers.label[row]},patient {i % 3}" for i, row in enumerate(part)]
        (images / "checked.csv").write_text("\n".join(["path,label,group", *lines]))
        watch = runs.monitor(run, images, reviewed=images / "checked.csv", **options)
        assert (watch.reviewed.errors, watch.reviewed.cases) == (0, 3)


def test_predict_judges_drift_over_the_whole_folder_as_monitor_does(
    all_runs, tmp_path, monkeypatch
):
    """Usual images, named so that the strangest of them fill the last batch."""
    monkeypatch.setattr("bayes_avu.posthoc.policy.IMAGES_PER_BATCH", 16)
    run = runs.open(shutil.copytree(all_runs["vanilla"], tmp_path / "run"))
    pixels = run.images("train")[0].permute(0, 2, 3, 1).numpy()
    pixels = pixels[run.model.decide(list(pixels)).novelty.argsort()]
    assert run.model.decide(list(pixels[-16:])).drifted.any()
    folder = write_folder(tmp_path / "new", {f"{i:03}.png": one for i, one in enumerate(pixels)})
    assert not runs.monitor(run, folder).alarm
    assert not runs.predict(run, folder, out=tmp_path / "decisions.csv").drifted
