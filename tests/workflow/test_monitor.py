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
