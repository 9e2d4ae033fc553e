"""Makes docs/images/page.png from a cluster under light load: `python -m tests.telemetry.screenshot`."""

import io
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from tests.cluster.launch import Cluster
from tests.telemetry.browser import Browser
from tests.tokenizers import CHATML

PICTURE = Path(__file__).parents[2] / "docs/images/page.png"
FLAGS = ("--decode", 2, "--threads", 1, "--kv-cache-memory-bytes", "64MiB", "--max-model-len", 2048)
# SmolLM2 does not think unless its template opens reasoning for it.
TEMPLATE = CHATML + "<think>\nLet me think."
WORDS = ("ship", "wind", "salt", "harbour", "night", "rope", "gull")


def keep_asking(cluster, draw, stop):
    while not stop.wait(draw.random()):
        prompt = "You write short stories about the sea. " * 4 + " ".join(draw.choices(WORDS, k=draw.randint(10, 120)))
        body = {"prompt": prompt, "max_tokens": draw.randint(30, 90), "ignore_eos": True}
        cluster.http.post("/v1/completions", json=body)


def photograph(browser, url):
    browser.call("Page.navigate", url=url)
    browser.wait_for("#status", "Ready")
    time.sleep(35)  # for the plots to fill
    browser.type("#budget", "24")
    browser.type("#limit", "70")
    browser.type("#question", "Why is the sky blue?", enter=True)
    browser.wait_for(".turn summary", "Reasoned for")
    browser.wait_for(".request[aria-pressed=true]", "ok")
    browser.evaluate("document.activeElement.blur()")
    browser.resize(1280, browser.evaluate("document.body.scrollHeight"))
    return browser.screenshot()


def save(png):
    PICTURE.parent.mkdir(exist_ok=True)
    Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, 2).save(PICTURE, optimize=True)


def main():
    stop = threading.Event()
    with (
        Cluster(*FLAGS, "--chat-template", TEMPLATE) as cluster,
        tempfile.TemporaryDirectory() as profile,
        Browser(profile) as browser,
        ThreadPoolExecutor(4) as clients,
    ):
        for seed in range(4):
            clients.submit(keep_asking, cluster, random.Random(seed), stop)
        try:
            save(photograph(browser, cluster.url))
        finally:
            stop.set()


if __name__ == "__main__":
    main()
