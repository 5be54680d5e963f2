"""The page in Chromium, on a real job."""

import csv
import os
import re
import shutil
import time

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import write_folder

from bayes_avu import load
from bayes_avu.web.server import serve

KEYS = {"red": "1", "green": "2", "blue": "3"}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PATIENCE_MS = 60_000

expect.set_options(timeout=PATIENCE_MS)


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

        def open_(address):
            page = context.new_page()
            page.goto(address)
            return page

        yield open_
    assert errors == []


@pytest.fixture
def job(open_job, colours):
    return open_job(colours(90), max_error=0.3)


@pytest.fixture
def page(job, open_tab):
    with serve(job) as address:
        yield open_tab(address)


def shown(page):
    """The name of the large picture, once there is one."""
    return page.locator("#viewer img:visible").get_attribute("alt")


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
            job.name(one.picture): None if one.label is None else job.classes[one.label]
            for one in job.labels(source="person")
        }
        if stored == expected or time.monotonic() > deadline:
            break
        page.wait_for_timeout(20)
    assert stored == expected


def tiles_of(page):
    """Each tile's label and name, once all their pictures have come."""
    expect(page.locator("#tiles")).to_be_visible()
    expect(page.locator(".thumbnail:empty")).to_have_count(0)
    titles = page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")
    return [tuple(title.split(" · ")) for title in titles]


# The images are so plain that there is no error to calibrate on, and too few to bound a risk.
@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
@pytest.mark.filterwarnings("ignore::bayes_avu.errors.DeferralWarning")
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
    expect(page.locator("#counts td:last-child")).to_have_text(["30", "30", "30", "0"])

    page.keyboard.press("b")
    label, corrected = tiles_of(page)[-1]
    assert label == "red"
    for key in ["ArrowDown"] * 4 + ["ArrowRight"] * 5 + ["3", "r"]:
        page.keyboard.press(key)
    expect(page.locator("#counts td:last-child")).to_have_text(["29", "30", "31", "0"])
    expect(page.locator("#saved")).to_contain_text("Everything is saved in")
    assert list(load(job.path).class_names) == list(KEYS)

    expect(page.locator("#result")).to_be_visible()
    with page.expect_download() as download:
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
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


def test_the_grid_confirms_suggestions_with_their_corrections(
    open_job, colours, frozen_run, open_tab
):
    job = open_job(colours(60), run=frozen_run, classes=None, pretrained=None, set=None)
    job.next(1)
    with serve(job) as address:
        page = open_tab(address)
        page.keyboard.press("g")
        expect(page.locator(".tile")).to_have_count(18)
        suggested = {name: label for label, name in tiles_of(page)}
        assert list(suggested.values()) == sorted(suggested.values(), key=job.classes.index)
        for key in ("Shift+ArrowRight", "x", "ArrowRight", "x", "u", "Enter"):
            page.keyboard.press(key)
        expect_answers(page, job, suggested | dict.fromkeys(list(suggested)[:2]))
        page.keyboard.press("u")
        expect_answers(page, job, {})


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
        page.wait_for_function(
            "() => performance.getEntries().filter(e => e.name.includes('/pictures/')).length >= 4"
        )
    names = [answer(page), answer(page)]
    expect(page.locator("#banner")).to_contain_text(re.compile("connection is lost.*2 answers"))
    with serve(job := open_job(images)):
        expect(page.locator("#banner")).to_be_hidden()
        expect_answers(page, job, {name: colour_of(name) for name in names})

        # What a closed tab could not send, the next one does.
        page.route("**/api/exchange", lambda route: route.abort())
        names.append(answer(page))
        expect(page.locator("#banner")).to_contain_text("1 answer to send")
        page.close()
        expect_answers(open_tab(address), job, {name: colour_of(name) for name in names})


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
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect_answers(page, job, {first: "éclat"})

        for key in ("k", "Tab", "Tab", "Tab", "Enter", "u", "Escape"):
            page.keyboard.press(key)
        page.reload()
        second = answer(page, "u")
        expect_answers(page, job, {first: "éclat", second: "part 0"})
        page.keyboard.press("1")  # Undo has the key that the class gave up.
        expect_answers(page, job, {first: "éclat"})

        picture = page.locator("#viewer img")
        fitted = picture.bounding_box()["width"]
        page.keyboard.press("z")
        expect(picture).to_have_attribute("src", re.compile("size=full"))
        assert picture.bounding_box()["width"] == pytest.approx(2.5 * fitted)
