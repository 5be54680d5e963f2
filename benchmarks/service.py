"""`serve`: one client's latency beside `decide`'s, and eight clients across a kill and a restart.

Usage: python benchmarks/service.py RUN IMAGES
"""

import csv
import http.client
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from timing import describe_machine, race

from bayes_avu import load

CLIENTS, REQUESTS = 8, 2000


def start(run: str, scratch: Path, port: int) -> tuple[subprocess.Popen, int]:
    options = [f"--port={port}", f"--keep={scratch / 'kept'}", f"--state={scratch / 'state.json'}"]
    command = [sys.executable, "-m", "bayes_avu", "serve", run, *options]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    return server, int(server.stdout.readline().rpartition(":")[2])


def ask(port: int, content: bytes) -> dict:
    """As a careful client does: again, until there is an answer."""
    while True:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("POST", "/decide", content)
            reply = connection.getresponse()
            if reply.status != 503:
                return json.load(reply)
        time.sleep(0.2)


def megabytes(server: subprocess.Popen) -> int:
    return int(subprocess.check_output(["ps", "-o", "rss=", str(server.pid)])) // 1024


def main(run: str, folder: str) -> None:
    describe_machine()
    paths = sorted(path for path in Path(folder).rglob("*.*") if path.suffix in (".png", ".jpg"))
    contents = [path.read_bytes() for path in paths[:: max(1, len(paths) // (REQUESTS + 200))]]
    images, model = cycle(contents), load(run)
    with TemporaryDirectory() as name, ThreadPoolExecutor(CLIENTS) as clients:
        scratch = Path(name)
        server, port = start(run, scratch, 0)
        try:
            contenders = {
                "decide": lambda: model.decide(next(images)),
                "serve --keep": lambda: ask(port, next(images)),
            }
            race("One image", contenders, rounds=60, warm_up=3)
            replies = [clients.submit(ask, port, content) for content in islice(images, REQUESTS)]
            replies[REQUESTS // 4].result()
            server.kill()
            server.wait()
            server, _ = start(run, scratch, port)
            for done in (REQUESTS // 2, REQUESTS * 3 // 4, REQUESTS):
                replies[done - 1].result()
                print(f"After {done:,} requests it holds {megabytes(server):,} MB")
            rows = [reply.result() for reply in replies]
        finally:
            server.terminate()
            server.wait()
        with (scratch / "kept/decisions.csv").open(encoding="utf-8") as table:
            listed = {row["path"] for row in csv.DictReader(table)}
        owed = [row["path"] for row in rows if row["decision"] == "defer" or row["path"]]
        lost = sum(path not in listed or not (scratch / "kept" / path).is_file() for path in owed)
        print(f"{len(rows):,} answers; {len(owed):,} images to keep, of which {lost} are lost")


if __name__ == "__main__":
    main(*sys.argv[1:])
