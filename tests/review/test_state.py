import numpy as np
from scipy import stats

from bayes_avu.workflow.review import ledger, pictures, state
from bayes_avu.workflow.review.result import statement_of
from bayes_avu.workflow.review.settings import Settings


def test_the_statement_holds_for_a_wrong_model_and_a_person_who_deletes_its_mistakes(
    colours, tmp_path, monkeypatch
):
    monkeypatch.setattr(ledger.AnswerLog, "append", lambda *_: None)
    found = pictures.Pictures(colours, tmp_path)
    assert not any(map(found.verify, range(300)))
    truth, failures = np.arange(300) // 100, []
    labels = np.where(np.arange(300) % 3 == 0, (truth + 1) % 3, truth)
    for seed in range(150):
        found.problems = {}
        settings = Settings(str(colours), ["b", "g", "r"], max_error=0.1, seed=seed)
        job = state.State(tmp_path, settings, found)
        job.begin_checks(labels, np.full(300, 0.999), suggested=set())
        while len(due := job.standing.due.tolist()):
            if job.standing.checking:
                job.note({p: "it is missing" for p in due if labels[p] != truth[p] and p % 2})
            job.record({p: int(truth[p]) for p in due if p not in found.problems})
        statement, standing = statement_of(job.standing, job.plan, settings), job.standing
        assert statement.done
        failures.append((standing.labels != truth)[standing.usable].mean() > statement.max_error)
        (tmp_path / "plan.safetensors").unlink()
    assert stats.binom.sf(sum(failures) - 1, len(failures), 0.05) > 0.001
    assert any(failures)
