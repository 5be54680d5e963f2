"""How soon the review page shows pictures, timed in Chromium on the real command. Linux only.

`photos DATA` takes 1,000 photos from class folders, with the default backbone and an empty feature
store, and answers four a second until the job is done. `large` takes 100,000 generated images
whose features are stored, and starts a new job.
"""

import argparse
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from timing import describe_machine

from bayes_avu import runs
from bayes_avu.data.folders import walk_images

KEYS = "1234567890"
SECONDS_A_PICTURE = 0.25  # Four answers a second: faster than a person can go on for long.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

# From the key's own time stamp to the end of the frame that first draws another picture, or the
# last screen. A press that the page does not count is repeated, and the wait runs from the first.
STOPWATCH = """() => {
    window.waits = [];
    const shown = () => document.getElementById("result").hidden
        ? document.querySelector("#viewer:not([hidden]) img")?.alt
        : "the result";
    let pressed = null;
    addEventListener("keydown", ({ timeStamp }) => {
        pressed ??= { at: timeStamp, on: shown() };
    }, true);
    new MutationObserver(() => {
        if (!pressed || !shown() || shown() === pressed.on) return;
        const { at } = pressed;
        pressed = null;
        requestAnimationFrame(() => setTimeout(() => waits.push(performance.now() - at)));
    }).observe(document.body, { childList: true, subtree: true, attributes: true });
    performance.setResourceTimingBufferSize(100000);
}"""
NAME_AND_STAGE = """() => [
    document.querySelector("#viewer:not([hidden]) img")?.alt,
    document.getElementById("stage").textContent,
]"""
ROUND_TRIPS = """performance.getEntriesByType("resource")
    .filter(({ name }) => name.endsWith("exchange")).map(({ duration }) => duration)"""


def summary(milliseconds: list[float]) -> str:
    median, high, most = np.percentile(milliseconds, [50, 95, 100])
    return f"median {median:.0f} ms, 95th percentile {high:.0f} ms, longest {most:.0f} ms"


def answer(page: Page, classes: list[str], keys: int) -> Counter[str]:
    """Press the key of each picture's folder. Returns how many were answered in each stage."""
    stages = Counter[str]()
    for _ in range(keys):
        # Asked at each frame, since Playwright's own waits back off to half a second.
        page.wait_for_function(
            '() => document.querySelector("#viewer:not([hidden]) img, #result:not([hidden])")'
        )
        if page.is_visible("#result"):
            break
        time.sleep(SECONDS_A_PICTURE)
        name, stage = page.evaluate(NAME_AND_STAGE)
        if name:
            stages[stage.rstrip(".")] += 1
            page.keyboard.press(KEYS[classes.index(Path(name).parent.name)])
    return stages


def measure(images: Path, out: Path, keys: int, *flags: str) -> None:
    classes = sorted(folder.name for folder in images.iterdir())
    command = [sys.executable, "-m", "bayes_avu", "review", str(images), "--out", str(out)]
    command += ["--classes", ",".join(classes), "--no-browser", *flags]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page()
        page.set_default_timeout(120_000)
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                page.goto(next(line for line in server.stdout or () if line.startswith("http")))
                page.wait_for_selector("#viewer img")
                taken = time.perf_counter() - start
                print(f"  First picture: {taken:.1f} s ({page.inner_text('#tally')})", flush=True)
                page.evaluate(STOPWATCH)
                start = time.perf_counter()
                stages = answer(page, classes, keys)
                pace = stages.total() / (time.perf_counter() - start)
                print(f"  Keys, {pace:.1f} a second: {dict(stages)} ({page.inner_text('#tally')})")
                print(f"  From a key to the next picture: {summary(page.evaluate('waits'))}")
                print(
                    f"  Round trips, which no key waits for: {summary(page.evaluate(ROUND_TRIPS))}"
                )
                status = Path(f"/proc/{server.pid}/status").read_text()
                peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
                print(f"  The command's peak memory: {peak:,.0f} MB")
            finally:
                server.kill()


def photos(scratch: Path, options: argparse.Namespace) -> None:
    paths = list(walk_images(options.data))
    chosen = random.Random(0).sample(paths, min(len(paths), 1000))
    for path in chosen:
        (folder := scratch / "photos" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    os.environ["BAYES_AVU_CACHE"] = str(scratch / "store")
    print(f"{len(chosen):,} photos, the default backbone, an empty feature store")
    measure(scratch / "photos", scratch / "job", options.keys or 1000)


def write_noisy_colours(root: Path, count: int) -> None:
    """Ten classes that overlap a little, so that the job has something to learn."""
    generator = np.random.default_rng(0)
    centres = generator.uniform(40, 215, (10, 3))
    for label in range(10):
        (root / str(label)).mkdir(parents=True)
    for number in range(count):
        colour = centres[number % 10] + generator.normal(0, 10, 3)
        pixels = (colour + generator.normal(0, 10, (14, 14, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(root / str(number % 10) / f"{number}.bmp")


def write_thin_backbone(folder: Path) -> None:
    """DINOv2-small's width, but one layer of random weights, which fills the store quickly."""
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=384, num_hidden_layers=1, num_attention_heads=6, mlp_ratio=1, image_size=14
    )
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessor(size={"shortest_edge": 14}, crop_size=14).save_pretrained(folder)


def large(scratch: Path, options: argparse.Namespace) -> None:
    kept = options.keep or scratch
    images, backbone = kept / f"{options.images}-images", kept / "backbone"
    os.environ["BAYES_AVU_CACHE"] = str(kept / "store")
    if not images.exists():
        write_noisy_colours(images, options.images)
        write_thin_backbone(backbone)
        with runs.review(images, out=scratch / "filling", model=str(backbone), size=14) as job:
            while (progress := job.progress()).prepared < progress.total:
                if progress.error:
                    raise SystemExit(progress.error)
                time.sleep(0.5)
    print(f"{options.images:,} images of 14 × 14 pixels, 384 stored features each, a new job")
    measure(images, scratch / "job", options.keys or 100, "--model", str(backbone), "--size", "14")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("photos", "large"))
    parser.add_argument("data", type=Path, nargs="?", help="for photos: at most 10 class folders")
    parser.add_argument("--keys", type=int, help="the most answers: 1,000, or 100 for large")
    parser.add_argument("--images", type=int, default=100_000, help="for large")
    parser.add_argument("--keep", type=Path, help="for large: keeps the images and their features")
    options = parser.parse_args()
    if options.part == "photos" and options.data is None:
        parser.error("photos needs DATA")
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        {"photos": photos, "large": large}[options.part](Path(scratch), options)


if __name__ == "__main__":
    main()
