import csv
import http.client
import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
import uvicorn
from PIL import Image
from support import CPU, cli

from bayes_avu import runs
from bayes_avu.workflow import service


def encoded(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def usual(count, seed=0, tint=0):
    random = np.random.default_rng(seed)
    colours = 110 + 30 * np.eye(3)[np.arange(count) % 3] + random.normal(0, 14, (count, 3))
    pixels = colours[:, None, None] + random.normal(0, 20, (count, 8, 8, 3)) + tint
    return list(map(encoded, pixels.clip(0, 255).astype(np.uint8)))


def ask(port, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(
            *(("GET", "/status") if body is None else ("POST", "/decide")), body, headers
        )
        reply = connection.getresponse()
        return reply.status, json.load(reply)


@pytest.fixture
def serving(frozen_run, tmp_path):
    @contextmanager
    def start(token=None, reset=False):
        places = tmp_path / "state.json", tmp_path / "kept"
        with (
            service.opened(frozen_run.path, *places, reset, CPU) as stream,
            service.listener_on("127.0.0.1", 0) as listener,
        ):
            config = uvicorn.Config(service.build_app(stream, token), ws="none", log_config=None)
            server = uvicorn.Server(config)
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield listener.getsockname()[1]
            finally:
                server.should_exit = True
                thread.join()

    return start


def test_it_answers_as_decide_does_and_a_retry_is_no_drift(serving, frozen_run):
    images = usual(6)
    expected = frozen_run.model.decide(images)
    with serving() as port:
        for image, wanted in zip(images, expected, strict=True):
            status, row = ask(port, image)
            assert (status, row["label"], row["decision"]) == (
                200,
                wanted["label"],
                wanted["decision"],
            )
            assert row["confidence"] == pytest.approx(wanted["confidence"], abs=1e-4)
        strange = usual(1, tint=120)[0]
        for _ in range(20):
            ask(port, strange)
        status = ask(port)[1]
    assert (status["alarm"], status["images"]) == (False, 26)
    assert status["risk_bound"] == frozen_run.risk_bound


def test_single_images_set_off_an_alarm_that_outlives_a_restart(serving, frozen_run):
    with serving() as port:
        for image in usual(24, tint=120):
            ask(port, image)
    images = usual(30)
    with serving() as port:
        status = ask(port)[1]
        decisions = [ask(port, image)[1]["decision"] for image in images]
    assert (status["alarm"], status["risk_bound"], status["images"]) == (True, None, 24)
    assert decisions == frozen_run.model.decide(images, drifted=True).decision.tolist()
    assert decisions != frozen_run.model.decide(images, drifted=False).decision.tolist()
    with serving(reset=True) as port:
        assert not ask(port)[1]["alarm"]


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
def test_update_takes_what_is_kept_and_counts_only_the_sample(
    serving, frozen_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(service, "SAMPLED_SHARE", 0.3)
    truth = {}
    with serving() as port:
        for number, image in enumerate(usual(70, seed=5)):
            row = ask(port, image)[1]
            assert row["path"] or row["decision"] == "accept"
            assert not row["path"] or (tmp_path / "kept" / row["path"]).read_bytes() == image
            truth[row["path"]] = f"c{number % 3}"
    table = tmp_path / "kept/decisions.csv"
    rows = [
        row | {"answer": truth[row["path"]]}
        for row in csv.DictReader(table.read_text().splitlines())
    ]
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    updated = runs.update(
        frozen_run, data=table, all_reviewed=True, out=tmp_path / "run", review_budget=0.2
    )
    sampled = len(list((tmp_path / "kept/sample").iterdir()))
    assert 10 < updated.updates[-1]["at_random"] == sampled < updated.updates[-1]["reviewed"]


def test_bad_requests_get_clear_refusals(serving, monkeypatch):
    monkeypatch.setattr(service, "MAX_BYTES", 1000)
    with serving() as port:
        assert ask(port, b"") == (
            415,
            {"detail": "The body is no image that can be read: it is empty."},
        )
        assert ask(port, b"no image")[0] == ask(port, usual(1)[0][:60])[0] == 415
        assert ask(port, bytes(1001))[0] == ask(port, iter([bytes(600)] * 2))[0] == 413
        assert ask(port, Origin="http://example.org")[0] == ask(port, Host="example.org")[0] == 403
    with serving(token="sesame") as port:
        assert ask(port)[0] == ask(port, Authorization="Bearer other")[0] == 401
        assert ask(port, Authorization="Bearer sesame")[0] == 200


def test_a_full_queue_is_refused_at_once(serving, monkeypatch):
    monkeypatch.setattr(service, "MAX_WAITING", 1)
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        service.Stream, "decide", lambda *_: entered.set() or {"ok": release.wait(60)}
    )
    with serving() as port, ThreadPoolExecutor(1) as client:
        first = client.submit(ask, port, b"x")
        entered.wait(60)
        assert ask(port, b"x")[0] == 503
        release.set()
        assert first.result()[0] == 200


def test_another_address_needs_a_token(frozen_run, monkeypatch):
    monkeypatch.delenv("BAYES_AVU_TOKEN", raising=False)
    monkeypatch.setattr(service, "listen", None)
    assert "--token" in cli("serve", frozen_run.path, "--host", "0.0.0.0").output


def test_the_command_prints_its_address_and_saves_when_it_is_stopped(frozen_run, tmp_path):
    state = tmp_path / "state.json"
    command = [
        sys.executable,
        "-m",
        "bayes_avu",
        "serve",
        frozen_run.path,
        "--port=0",
        f"--state={state}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            host, _, port = server.stdout.readline().strip().rpartition(":")
            assert host == "http://127.0.0.1"
            assert ask(int(port), usual(1)[0])[0] == 200
        finally:
            server.terminate()
    assert sum(json.loads(state.read_text())["counts"].values()) == 1
