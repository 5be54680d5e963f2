"""The page in Chromium, on a real job whose replies are slow."""

import csv
import os
import re
import shutil
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import write_folder

from bayes_avu import load
from bayes_avu.errors import UnreadableImageError
from bayes_avu.review.job import Job
from bayes_avu.review.server import serve

KEYS = {"red": "1", "green": "2", "blue": "3"}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PATIENCE_MS = 60_000
# The page counts no press that comes sooner after a picture, or after a change by the server.
LOOK_MS, SURPRISE_MS = 210, 610

expect.set_options(timeout=PATIENCE_MS)
# The images are so plain that there is no error to calibrate on, and too few to bound a risk.
pytestmark = [
    pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning"),
    pytest.mark.filterwarnings("ignore::bayes_avu.errors.DeferralWarning"),
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        stop = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        stop("the page's tests need chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", *OFFLINE])


@pytest.fixture
def open_tab(browser):
    errors = []
    with browser.new_context(viewport={"width": 900, "height": 600}) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda error: errors.append(error.error))

        def open_(address, script=""):
            page = context.new_page()
            page.add_init_script(script)
            page.goto(address)
            return page

        yield open_
    assert errors == []


@pytest.fixture(autouse=True)
def replies(monkeypatch):
    """Each takes a tenth of a second. While this event is cleared, none comes at all."""
    flowing, questions = threading.Event(), Job.questions
    flowing.set()

    def slowly(*arguments):
        reply = questions(*arguments)
        time.sleep(0.1)
        flowing.wait(PATIENCE_MS / 1000)
        return reply

    monkeypatch.setattr(Job, "questions", slowly)
    yield flowing
    flowing.set()


@pytest.fixture
def job(open_job, colours):
    return open_job(colours(90), max_error=0.3)


@pytest.fixture
def page(job, open_tab):
    with serve(job) as address:
        yield open_tab(address)


@pytest.fixture
def grid(open_job, colours, frozen_run, open_tab):
    """A page that shows 18 suggestions, and its job."""
    job = open_job(colours(60), run=frozen_run, classes=None, pretrained=None, set=None)
    job.next(1)
    with serve(job) as address:
        page = open_tab(address)
        shown(page)
        page.keyboard.press("g")
        yield page, job


def shown(page):
    """The name of the large picture, after a look at it."""
    name = page.locator("#viewer img:visible").get_attribute("alt")
    page.wait_for_timeout(LOOK_MS)
    return name


def press(page, *keys):
    """No faster than a finger."""
    for key in keys:
        page.keyboard.press(key, delay=90)


def send_key(page, key, code, began=None, modifiers=0):
    """As any layout sends it: what it types, and where it lies."""
    session = page.context.new_cdp_session(page)
    event = {"key": key, "code": code, "modifiers": modifiers, "timestamp": began or time.time()}
    for kind in ("keyDown", "keyUp"):
        session.send("Input.dispatchKeyEvent", {"type": kind, **event})


def click_again(page, selector, began):
    """The second half of a double click."""
    box = page.locator(selector).first.bounding_box()
    session = page.context.new_cdp_session(page)
    event = {"x": box["x"] + 5, "y": box["y"] + 15, "button": "left", "clickCount": 2}
    for kind in ("mousePressed", "mouseReleased"):
        session.send("Input.dispatchMouseEvent", {"type": kind, "timestamp": began, **event})


def await_prefetch(page):
    page.wait_for_function(
        "() => performance.getEntries().filter(e => e.name.includes('/pictures/')).length >= 4"
    )


def image_named(job, name):
    return next(picture for picture in range(len(job)) if job.name(picture) == name)


def change_questions(monkeypatch, change):
    questions = Job.questions
    monkeypatch.setattr(Job, "questions", lambda *arguments: change(questions(*arguments)))


def colour_of(name):
    return name.partition("/")[0]


def answer(page, key=None):
    name = shown(page)
    page.keyboard.press(key or KEYS[colour_of(name)])
    return name


def expect_answers(page, job, expected):
    """Waits until the job holds exactly these answers, by the pictures' names."""
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while True:
        stored = {
            job.name(one.image): None if one.label is None else job.classes[one.label]
            for one in job.labels(source="person")
        }
        if stored == expected or time.monotonic() > deadline:
            break
        page.wait_for_timeout(20)
    assert stored == expected


def tiles_of(page, count=None):
    """Each tile's label and name, after a look at all their pictures."""
    expect(page.locator("#tiles")).to_be_visible()
    if count:
        expect(page.locator(".tile")).to_have_count(count)
    expect(page.locator(".thumbnail:empty")).to_have_count(0)
    page.wait_for_timeout(SURPRISE_MS)
    titles = page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")
    return [tuple(title.split(" · ")) for title in titles]


def test_a_whole_job_by_keyboard(job, page):
    checks = 0
    while page.wait_for_selector("#viewer img:visible, #result:visible").get_attribute("alt"):
        if page.inner_text("#caption").startswith("Spot check"):
            checks += 1
            assert page.locator(".suggested, #confirm:visible").count() == 0
        answer(page)
    statement = job.statement()
    assert checks > 0
    assert statement.by_model > 0
    expect(page.locator("#verdict")).to_have_text("Done")
    expect(page.locator("#statement")).to_contain_text(f"You labelled {statement.by_person} of 90")
    totals = page.locator("#counts td:nth-last-child(2)")
    expect(totals).to_have_text(["30", "30", "30", "0"])
    missed = [str(count.max_missed) for count in statement.classes]
    expect(page.locator("#counts .missed")).to_have_text([*missed, ""])

    page.keyboard.press("b")
    label, corrected = tiles_of(page)[-1]
    assert label == "red"
    for key in ["ArrowDown"] * 4 + ["ArrowRight"] * 5 + ["3", "r"]:
        page.keyboard.press(key)
    expect(totals).to_have_text(["29", "30", "31", "0"])
    expect(page.locator("#saved")).to_contain_text("Everything is saved in")
    assert list(load(job.path).class_names) == list(KEYS)

    expect(page.locator("#result")).to_be_visible()
    with page.expect_download() as download:
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert len(rows) == 90
    unexpected = [row for row in rows if row["label"] != colour_of(row["path"])]
    assert [(r["path"], r["label"], r["source"]) for r in unexpected] == [
        (corrected, "blue", "person")
    ]


def test_a_held_key_answers_once_and_any_answer_can_be_undone(job, page):
    first = shown(page)
    for _ in range(4):  # Every press but the first is marked as a repeat.
        page.keyboard.down("1")
        second = shown(page)
    page.keyboard.up("1")
    assert answer(page, "x") == second
    expect_answers(page, job, {first: "red", second: None})

    page.keyboard.press("u")
    assert shown(page) == second
    page.keyboard.press("Control+z")
    assert shown(page) == first
    expect_answers(page, job, {})
    answer(page, "2")
    assert shown(page) == second
    expect_answers(page, job, {first: "green"})


def test_the_grid_confirms_suggestions_with_their_corrections(grid):
    page, job = grid
    suggested = {name: label for label, name in tiles_of(page, 18)}
    assert list(suggested.values()) == sorted(suggested.values(), key=job.classes.index)
    corrections = dict.fromkeys(list(suggested)[:2])
    press(page, "Shift+ArrowRight", "x", "ArrowRight", "x", "u")
    page.wait_for_timeout(LOOK_MS)
    page.click("#confirm")
    clicked = time.time()
    expect_answers(page, job, suggested | corrections)
    tiles_of(page, 18)
    click_again(page, "#confirm", clicked + 0.4)
    press(page, "u")
    expect_answers(page, job, corrections)


def test_a_correction_in_the_grid_outlasts_a_reload(grid):
    page, job = grid
    _, corrected = tiles_of(page, 18)[0]
    press(page, "x")
    page.reload()
    expect_answers(page, job, {corrected: None})
    shown(page)
    press(page, "g")
    expect(page.locator(".tile")).to_have_count(18)
    expect(page.locator(f".tile[title$=' {corrected}']")).to_have_count(0)


def test_suggestions_that_come_late_are_shown_and_never_confirmed_unseen(grid, monkeypatch):
    page, job = grid
    suggestions = [None]
    change_questions(
        monkeypatch, lambda all_: [replace(q, suggestion=suggestions[0]) for q in all_]
    )
    page.reload()
    shown(page)
    press(page, "g")
    assert {label for label, _ in tiles_of(page, 18)} == {"No label"}
    suggestions[0], pressed = 1, time.time()
    expect(page.locator("#caption")).to_contain_text("These are the model's suggestions")
    send_key(page, "Enter", "Enter", pressed)
    expect(page.locator("#notice")).to_contain_text("Not counted")
    suggestions[0] = 2
    page.wait_for_event("response")
    tiles = tiles_of(page)
    press(page, "Enter")
    expect_answers(page, job, {name: job.classes[1] for _, name in tiles})


def test_a_bounce_or_a_double_click_answers_once(job, page):
    first = shown(page)
    send_key(page, "1", "Digit1", pressed := time.time())
    second = shown(page)
    for delay in (0.03, 0.15):
        send_key(page, "1", "Digit1", pressed + delay)
    assert shown(page) == second
    clicked = time.time()
    page.click("#choices button >> nth=1")
    third = shown(page)
    click_again(page, "#choices button", clicked + 0.45)
    assert answer(page, "3") == third
    expect_answers(page, job, {first: "red", second: "green", third: "blue"})


def test_a_press_that_began_on_another_picture_does_not_count(job, page):
    first = shown(page)
    page.hover("#choices button")
    page.mouse.down()
    page.fill("#search", "red")
    job.record({image_named(job, first): 2})
    expect(page.locator("#caption")).not_to_have_text(first)
    second = shown(page)
    page.wait_for_timeout(SURPRISE_MS)
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("Not counted")
    page.keyboard.press("Escape")
    page.mouse.up()

    page.hover("#choices button")
    page.mouse.down()
    job.record({image_named(job, second): 2})
    expect(page.locator("#caption")).not_to_have_text(second)
    third = shown(page)
    page.wait_for_timeout(SURPRISE_MS)
    page.mouse.up()
    assert answer(page, "2") == third
    expect_answers(page, job, {first: "blue", second: "blue", third: "green"})


def test_a_typed_class_is_the_one_typed_and_goes_to_its_own_picture(
    open_job, colours, open_tab, replies
):
    with serve(job := open_job(colours(30), classes=["no_defect", "defect_deep"])) as address:
        page = open_tab(address)
        await_prefetch(page)
        replies.clear()
        expected = {}
        for keys, label in (("/defect\n", "defect"), ("1", "no_defect"), ("/cannot TELL\n", None)):
            expected[shown(page)] = label
            page.keyboard.type(keys)
        replies.set()
        expect_answers(page, job, expected)

        press(page, "k")
        page.fill("#new-class", "Cannot tell")
        press(page, "Enter")
        expect(page.locator("#settings-report.failed")).not_to_be_empty()
        page.fill("#class-keys input >> nth=2", "half a na")
        press(page, "Escape")
        expect(page.locator("#settings")).to_be_hidden()
        press(page, "u", "u", "u")
        expect_answers(page, job, {})
        assert job.classes == ["no_defect", "defect_deep", "defect"]


def test_keys_work_on_other_layouts_and_with_an_input_method(job, page):
    expected = {}
    for key, code, label in (
        ("ч", "KeyX", None),
        ("&", "Digit1", "red"),
        ("۲", "Digit2", "green"),
        ("Process", "Digit3", "blue"),
        ("x", "KeyB", None),  # Dvorak
    ):
        expected[shown(page)] = label
        send_key(page, key, code)
    expect_answers(page, job, expected)
    control, shift = 2, 8
    send_key(page, "г", "KeyU")
    send_key(page, "я", "KeyZ", modifiers=control)
    send_key(page, "Z", "KeyZ", modifiers=control + shift)
    expect_answers(page, job, dict(list(expected.items())[:3]))


def test_an_old_answer_from_a_closed_tab_never_overrules_a_newer_one(job, page, open_tab):
    """Though that tab's clock is an hour ahead, as on the far side of a tunnel."""
    address = page.url
    page.close()
    ahead = open_tab(address, "{ const now = Date.now; Date.now = () => now() + 3600e3; }")
    await_prefetch(ahead)
    ahead.route("**/api/exchange", lambda route: route.abort())
    overruled, kept = answer(ahead, "1"), answer(ahead, "1")
    ahead.close()
    job.record({image_named(job, overruled): 1})
    expect_answers(open_tab(address), job, {overruled: "green", kept: "red"})


def test_a_stale_browse_sends_its_answer_and_its_menu_follows_the_job(job, page):
    name = answer(page, "1")
    press(page, "b")
    assert tiles_of(page, 1) == [("red, by you", name)]
    job.record({image_named(job, name): 1})
    job.rename_class("green", "lime")
    options = page.locator("#browsed-class option")
    expect(options).to_have_text(["red (0)", "lime (1)", "blue (0)", "Cannot tell (0)"])
    press(page, "1")
    expect_answers(page, job, {name: "red"})
    expect(options.first).to_have_text("red (1)")


def test_two_tabs_get_different_pictures_and_undo_only_their_own(job, page, open_tab):
    shown(page)
    other = open_tab(page.url)
    names = [answer(tab) for tab in (page, other, page, other)]
    assert len(set(names)) == 4
    expect_answers(page, job, {name: colour_of(name) for name in names})
    page.keyboard.press("u")
    expect_answers(page, job, {name: colour_of(name) for name in names if name != names[2]})


def test_a_lost_connection_is_shown_and_loses_no_answer(open_job, colours, open_tab):
    images = colours(90)
    with open_job(images) as job, serve(job) as address:
        page = open_tab(address)
        await_prefetch(page)
    names = [answer(page), answer(page)]
    expect(page.locator("#banner")).to_contain_text(re.compile("connection is lost.*2 answers"))
    # Each file gets the next one's number.
    paths = sorted(images.glob("*/*.png"))
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[-1:] + contents[:-1], strict=True):
        path.write_bytes(content)
    old_names = [path.relative_to(images).as_posix() for path in paths]
    renamed = dict(zip(old_names, old_names[1:] + old_names[:1], strict=True))
    expected = {renamed[name]: colour_of(name) for name in names}
    with serve(job := open_job(images)):
        expect(page.locator("#banner")).to_be_hidden()
        expect_answers(page, job, expected)


def test_the_page_works_with_site_data_blocked_and_through_a_tunnel(job, open_tab):
    blocked = """for (const name of ["localStorage", "sessionStorage"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("Blocked"); } });
    }"""
    with serve(job) as address, tunnel(urlsplit(address).port) as port:
        page = open_tab(f"http://localhost:{port}{urlsplit(address).path}", blocked)
        expect_answers(page, job, {answer(page, "2"): "green"})
        page.route("**/api/exchange", lambda route: route.abort())
        answer(page)
        expect(page.locator("#banner")).to_contain_text("Keep this tab open")
        page.close()


@contextmanager
def tunnel(port):
    """As `ssh -L` does: another local port, whose bytes go to `port`."""

    def carry(source, target):
        with suppress(OSError), source:
            while chunk := source.recv(2**16):
                target.sendall(chunk)
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=carry, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def test_the_run_follows_corrections_with_no_tab_and_a_failure_is_told(job, open_tab, monkeypatch):
    while paths := job.next(50):
        job.answer({path: path.parent.name for path in paths})
    refitted, reports = [], []

    def refit():
        refitted.append(len(job.labels(label=-1)))
        if refitted[-1] < 2:
            raise ValueError("the disk is full")

    monkeypatch.setattr(job, "refit", refit)
    with serve(job, report=reports.append) as address:
        page = open_tab(address)
        expect(page.locator("#saved")).to_contain_text("training failed: the disk is full")
        assert "saved" not in page.inner_text("#saved")
        press(page, "b")
        own = [name for label, name in tiles_of(page) if label == "red, by you"][:2]
        press(page, "x", "x")
        while len(job.labels(label=-1)) < 2:
            page.wait_for_timeout(20)
        page.close()
        while paths := job.next(50):
            job.answer({path: path.parent.name for path in paths})
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while "Everything is saved" not in reports[-1]:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert refitted[-1] == 2
    rows = csv.DictReader((job.path / "labels.csv").read_text("utf-8-sig").splitlines())
    assert sorted(row["path"] for row in rows if row["label"] not in KEYS) == sorted(own)


def test_zoom_keeps_the_point_under_the_pointer_and_shows_every_pixel(open_job, open_tab, tmp_path):
    (images := tmp_path / "tall").mkdir()
    Image.new("RGB", (700, 7000), "red").save(images / "a.jpg")
    with serve(open_job(images)) as address:
        page = open_tab(address)
        shown(page)
        picture = page.locator("#viewer img")
        pane = picture.bounding_box()
        x, y = round(pane["x"] + pane["width"] / 2 + 15), round(pane["y"] + 20)

        def under_pointer():
            box = picture.bounding_box()
            return (x - box["x"]) / box["width"], (y - box["y"]) / box["height"]

        before = under_pointer()
        page.mouse.move(x, y)
        for _ in range(6):
            page.mouse.wheel(0, -200)
        expect(picture).to_have_js_property("naturalHeight", 7000)
        assert picture.bounding_box()["height"] > 10 * pane["height"]
        assert under_pointer() == pytest.approx(before, abs=0.003)
        press(page, "g", "z")
        shown(page)
        assert picture.bounding_box()["height"] == pytest.approx(pane["height"], abs=1)


def test_a_picture_that_cannot_be_shown_says_why_and_can_only_be_passed(job, open_tab, monkeypatch):
    def refuse(*_):
        raise UnreadableImageError("its pixels are out of reach")

    monkeypatch.setattr(job, "picture", refuse)
    with serve(job) as address:
        page = open_tab(address)
        expect(page.locator("#viewer")).to_contain_text("Its pixels are out of reach")
        name = page.inner_text("#caption")
        page.wait_for_timeout(LOOK_MS)
        press(page, "1", "x")
        expect_answers(page, job, {name: None})


def test_the_header_speaks_of_the_picture_below_it(job, open_tab, monkeypatch):
    progress = job.progress
    monkeypatch.setattr(job, "progress", lambda: replace(progress(), stage="checking"))
    change_questions(monkeypatch, lambda all_: [replace(q, suggestion=0) for q in all_])
    with serve(job) as address:
        page = open_tab(address)
        expect(page.locator("#confirm")).to_contain_text("Agree")
        expect(page.locator("#stage")).to_have_text("Labelling the rest.")
        change_questions(
            monkeypatch, lambda all_: [replace(q, blind=True, suggestion=None) for q in all_]
        )
        expect(page.locator("#stage")).to_have_text("Spot checks.")
        expect(page.locator("#confirm")).to_be_hidden()


def test_on_a_tablet_no_class_name_is_cut(open_job, colours, open_tab):
    classes = [f"surface_defect_on_the_housing_type_{letter}" for letter in "abc"]
    with serve(open_job(colours(30), classes=classes)) as address:
        page = open_tab(address)
        page.set_viewport_size({"width": 768, "height": 1024})
        shown(page)
        press(page, "g")
        tiles_of(page, 18)
        press(page, "1")
        expect(page.locator(".tile span").first).to_have_text(classes[0])
        cut = """spans => spans.filter((span) => span.scrollWidth > span.clientWidth
            || span.offsetHeight > span.closest(".tile, .choice").clientHeight).length"""
        assert page.locator(".tile span, .choice span").evaluate_all(cut) == 0


def test_names_stay_text_from_no_classes_to_the_result(open_job, open_tab, tmp_path):
    hostile, renamed = "<img src=x onerror=\"document.title='run'\">", "<b>&amp;</b>"
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    images = write_folder(tmp_path / "in", {f"{i}{hostile}.png": p for i, p in enumerate(pixels)})
    (images / f"{hostile}.png").write_text("not an image")
    with serve(job := open_job(images, classes=None)) as address:
        page = open_tab(address)
        name = shown(page)
        expect(page.locator("#caption")).to_have_text(name)
        expect(page.locator("#search")).to_be_focused()
        page.keyboard.insert_text(hostile)
        page.keyboard.press("Enter")
        expect_answers(page, job, {name: hostile})
        expect(page.locator("#choices span")).to_have_text([hostile])

        page.click("#show-problems")
        expect(page.locator("#problem-list strong")).to_have_text([f"{hostile}.png"])
        page.keyboard.press("Escape")
        page.keyboard.press("k")
        page.fill("#class-keys input", renamed)
        page.keyboard.press("Enter")
        expect(page.locator("#choices span")).to_have_text([renamed])
        page.keyboard.press("Escape")
        page.keyboard.press("b")
        assert tiles_of(page) == [(f"{renamed}, by you", name)]
        page.keyboard.press("r")
        expect(page.locator("#counts span").first).to_have_text(renamed)
        expect(page.locator("#verdict")).to_have_text("Unfinished")
        assert page.locator("b, [onerror]").count() == 0


def test_search_chosen_keys_and_zoom(open_job, colours, open_tab):
    classes = [f"part {number}" for number in range(60)] + ["Éclair", "éclat"]
    with serve(job := open_job(colours(12), classes=classes)) as address:
        page = open_tab(address)
        first = shown(page)
        page.keyboard.type("/ecla")
        expect(page.locator("#choices button")).to_have_count(3)
        press(page, "ArrowDown", "ArrowDown", "Enter")
        expect_answers(page, job, {first: "éclat"})

        for key in ("k", "Tab", "Tab", "Tab", "Enter", "u", "Escape"):
            page.keyboard.press(key)
        while not (job.path / "keys.json").exists():
            page.wait_for_timeout(20)
    # Another port is another site to the browser, with none of this one's storage.
    with socket.create_server(("127.0.0.1", urlsplit(address).port)), serve(job) as elsewhere:
        page.goto(elsewhere)
        second = answer(page, "u")
        expect_answers(page, job, {first: "éclat", second: "part 0"})
        page.keyboard.press("1")  # Undo has the key that the class gave up.
        expect_answers(page, job, {first: "éclat"})

        picture = page.locator("#viewer img")
        fitted = picture.bounding_box()["width"]
        page.keyboard.press("z")
        expect(picture).to_have_attribute("src", re.compile("size=full"))
        assert picture.bounding_box()["width"] == pytest.approx(2.5 * fitted)
