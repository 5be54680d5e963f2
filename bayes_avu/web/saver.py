"""Writes a job's result in the background, whenever it is done and has changed."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

from bayes_avu.workflow.review.job import Job


class Saver:
    """`report` is given a sentence for the terminal after each time."""

    def __init__(self, job: Job, report: Callable[[str], object]) -> None:
        self._job, self._report = job, report
        self._worker = ThreadPoolExecutor(1, "saver")
        self._saving: Future[str] | None = None
        self._stale = True
        self._lock = Lock()

    def mark_stale(self) -> None:
        self._stale = True

    def save_if_stale(self) -> None:
        """Changes that come during a save wait for the next call, so that they are saved as one."""
        with self._lock:
            if self._stale and (self._saving is None or self._saving.done()):
                self._stale = False
                self._saving = self._worker.submit(self._save)

    def describe(self) -> str:
        if self._stale or self._saving is None or not self._saving.done():
            return f"Training the model on these labels, in {self._job.path}…"
        return self._saving.result()

    def close(self) -> None:
        self._worker.shutdown()

    def _save(self) -> str:
        try:
            statement = self._job.finish().text
        except Exception as error:  # The page must still give the statement and the labels.
            self._report(outcome := f"The result could not be written: {error}")
        else:
            outcome = f"Everything is saved in {self._job.path}."
            self._report(f"{statement}\n{outcome}")
        return outcome
