import numpy as np
from scipy import stats

from bayes_avu.review import state
from bayes_avu.review.result import statement_of
from bayes_avu.review.settings import Settings


def test_the_statement_holds_for_a_wrong_model_and_a_person_who_deletes_its_mistakes(
    colours, tmp_path, monkeypatch
):
    monkeypatch.setattr(state.AnswerLog, "append", lambda *_: None)
    truth, failures, missed = np.arange(300) // 100, [], []
    labels = np.where(np.arange(300) % 3 == 0, (truth + 1) % 3, truth)
    for seed in range(150):
        job = state.State(tmp_path, Settings(str(colours), list("bgr"), max_error=0.1, seed=seed))
        assert all(map(job.verify, range(300)))
        job.begin_checks(np.arange(300), labels, np.full(300, 0.999))
        while len(due := job.labels.due.tolist()):
            deleted = [p for p in due if job.labels.checking and labels[p] != truth[p] and p % 2]
            for picture in deleted:
                job.leave_out(picture, job.pictures.path(picture), "it is missing")
            job.record({p: int(truth[p]) for p in due if p not in deleted})
        statement, usable = statement_of(job), job.labels.usable
        assert statement.done
        wrong = usable & (job.labels.labels != truth)
        failures.append(wrong.sum() / usable.sum() > statement.max_error)
        counts = np.bincount(truth[wrong], minlength=3)
        missed.append((counts > [one.max_missed for one in statement.classes]).any())
        (tmp_path / "plan.safetensors").unlink()
    assert stats.binom.sf(sum(failures) - 1, len(failures), 0.05) > 0.001
    assert any(failures)
    assert sum(missed) <= sum(failures)
