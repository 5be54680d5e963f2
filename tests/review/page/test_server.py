"""The server, through a real socket on loopback and with no browser."""

import io
import json
import socket
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from support import FROZEN, cli

from bayes_avu.review.server import MAX_REQUEST_BYTES, serve


def ask(address, path="", body=None, **headers):
    """A path is relative to the page's address, unless it starts with a slash."""
    url = urlsplit(address)
    if body is not None:
        body, headers = json.dumps(body), {"Content-Type": "application/json"} | headers
    with closing(HTTPConnection(url.hostname, url.port, timeout=60)) as connection:
        path = path if path.startswith("/") else url.path + path
        connection.request("GET" if body is None else "POST", path, body, headers)
        reply = connection.getresponse()
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=reply.read())


def exchange(*steps):
    return {"tab": "a", "count": 1, "steps": steps}


def step(answers, undo=False):
    time.sleep(0.002)  # The log tells times apart by the millisecond, and so does the page.
    return {"at": time.time(), "answers": answers, "undo": undo}


def images_of(job):
    """The checksums of a new job's images, in the order of their names."""
    job.next(1)
    return sorted((question.image for question in job.questions(100, "a")), key=job.name)


def answers_of(job):
    return {label.image: label.label for label in job.labels(source="person")}


@pytest.fixture
def job(open_job, colours):
    return open_job(colours(12))


@pytest.fixture
def address(job):
    with serve(job) as address:
        yield address


def test_every_request_needs_the_token(job, address):
    token = urlsplit(address).path.strip("/")
    assert len(token) >= 32
    image = images_of(job)[0]
    for path in ("", "main.js", f"pictures/{image}", "api/problems", "downloads/labels.csv"):
        assert ask(address, path).status == 200
        for root in ("/", f"/{token[:-1]}/", f"/{token}x/", "/%C3%A9/", f"/x/{token}/"):
            assert ask(address, root + path).status == 403
    assert ask(address, "/api/exchange", exchange(step({image: 1}))).status == 403
    assert answers_of(job) == {}


def test_host_and_origin_must_be_the_page_itself(job, address):
    url = urlsplit(address)
    assert url.hostname == "127.0.0.1"
    for host in ("site.example", f"site.example:{url.port}", "127.0.0.1.site.example", ""):
        assert ask(address, Host=host).status == 403
    image = images_of(job)[0]
    request = exchange(step({image: 1}))
    for origin in ("http://site.example", "null", f"http://127.0.0.1:{url.port + 1}"):
        assert ask(address, "api/exchange", request, Origin=origin).status == 403
    assert answers_of(job) == {}

    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert ask(address, "api/exchange", request, **tunnel).status == 200
    assert answers_of(job) == {image: 1}
    assert "default-src 'self'" in ask(address).headers["Content-Security-Policy"]


def test_a_large_request_is_refused_unread(address):
    declared = {"Content-Length": str(MAX_REQUEST_BYTES + 1)}
    assert ask(address, "api/exchange", exchange(), **declared).status == 413
    assert ask(address, "api/problems", **{"Transfer-Encoding": "chunked"}).status == 411
    padded = exchange() | {"padding": "x" * (MAX_REQUEST_BYTES - 100)}
    assert ask(address, "api/exchange", padded).status == 200


def test_only_the_jobs_images_are_served_and_by_checksum(job, address, tmp_path):
    image = images_of(job)[5]
    served = Image.open(io.BytesIO(ask(address, f"pictures/{image}").body))
    with Image.open(tmp_path / "images" / job.name(image)) as original:
        assert np.array_equal(served, original)
    assert ask(address, "pictures/5").status == 400
    for path in (f"pictures/{job.name(image)}", "../routes.py", "%2e%2e/routes.py"):
        assert ask(address, path).status == 404
    assert ask(address, "downloads/page.json").status == 422


@pytest.mark.filterwarnings("ignore:Most of the images of more than 8 bits")
def test_pictures_are_upright_and_in_eight_bits(open_job, tmp_path):
    (images := tmp_path / "images").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (3200, 800), "red").save(images / "a.jpg", exif=turned)
    Image.fromarray(np.full((8, 8), 257 * 200, np.uint16)).save(images / "b.tiff")
    with serve(job := open_job(images)) as address:
        a, b = images_of(job)
        screen, full, deep = (
            Image.open(io.BytesIO(ask(address, f"pictures/{path}").body))
            for path in (a, f"{a}?size=full", b)
        )
    assert (screen.size, full.size) == ((400, 1600), (800, 3200))
    assert deep.getpixel((0, 0)) == (200, 200, 200)


def test_a_step_that_is_sent_again_does_not_overrule_a_later_one(job, address):
    a, b, *_ = images_of(job)
    first, later = step({a: 1, b: -1}), step({a: "violet"})
    for each in (first, later, first, later):
        ask(address, "api/exchange", exchange(each))
    assert answers_of(job) == {a: 3, b: None}
    ask(address, "api/exchange", exchange(step({a: 3}, undo=True), later))
    assert answers_of(job) == {a: 1, b: None}


def test_a_refused_answer_holds_up_no_other(job, address):
    a, b, c, *_ = images_of(job)
    steps = step({a: 99}), step({"0" * 64: 0, b: 0}), step({c: "cannot tell"})
    reply = json.loads(ask(address, "api/exchange", exchange(*steps)).body)
    assert len(reply["refusals"]) == 3
    assert answers_of(job) == {b: 0}
    for path, body in (("api/exchange", {"tab": "a"}), ("api/classes/0", {"name": "blue"})):
        refused = ask(address, path, body)
        assert refused.status in (400, 422)
        assert json.loads(refused.body)["detail"].endswith(".")


def test_the_address_outlasts_the_server_unless_its_port_is_taken(job):
    with serve(job) as first:
        ask(first)
    with serve(job) as second:
        assert second == first
    port = urlsplit(first).port
    with socket.create_server(("127.0.0.1", port)):
        with serve(job) as third:
            assert urlsplit(third).port != port
            assert ask(third).status == 200
        with pytest.raises(ValueError, match=f"port {port} is in use"), serve(job, port):
            pass


def test_the_command_names_the_missing_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = cli("review", tmp_path, "--out", tmp_path / "job")
    assert result.exit_code == 1
    assert 'needs uvicorn: pip install "bayes-avu[review]"' in result.output


def test_the_command_prints_its_address_and_exports_when_stopped(
    monkeypatch, colours, backbone, tmp_path
):
    opened = []

    def answer_once_and_stop(address):
        opened.append(address)
        while not (asked := json.loads(ask(address, "api/exchange", exchange()).body)["questions"]):
            time.sleep(0.02)
        ask(address, "api/exchange", exchange(step({asked[0]["image"]: 2})))
        raise KeyboardInterrupt

    monkeypatch.setattr("webbrowser.open", answer_once_and_stop)
    flags = ["--classes", "red,green,blue", "--per-class", "red=0.01", "--pretrained", backbone]
    flags += [f"--set={key}={json.dumps(value)}" for key, value in FROZEN.items()]
    result = cli("review", colours(12), "--out", tmp_path / "job", *flags)
    assert result.exit_code == 0
    assert opened[0] in result.output.splitlines()
    assert "Run the same command again" in result.output
    assert ".png,blue,person" in (tmp_path / "job" / "labels.csv").read_text()
