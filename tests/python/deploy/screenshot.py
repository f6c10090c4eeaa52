"""Draws docs/operate/status.png: the status page, after a minute of four clients at work.

PYTHONPATH=tests/python/support build/venv/bin/python tests/python/deploy/screenshot.py
"""

import json
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from browser import open_browser
from daemons import ROOT, Daemon
from owners import Owner

SECONDS = 64
QUOTAS = {"gp-lab": "1GiB", "trainer-a": "2GiB", "trainer-b": "1GiB", "quantizer": "512MiB"}


def factorizing(client):
    a = np.tile(np.eye(64, dtype=np.float32), (256, 1, 1))
    client.put("kernel", a)
    return lambda: client.cholesky(a)


def training(name, size):
    def start(client):
        optimizer = client.define_optimizer("o", "adamw", [client.zeros("w", size, dtype="f32")])
        gradient = client.put("g", np.ones(size, np.float32))
        owner = Owner(client, client.name).open(name)
        sources = {"tensors": {"model/w": {"buffer": "w"}}, "optimizers": {"adamw": {"name": "o"}}}

        def iterate():
            step = optimizer.step({"w": gradient}).step
            if step % 10 == 0:
                owner.renew()
                owner.take(step, name, tensors={}, metadata={"sources": sources})

        return iterate

    return start


def quantizing(client):
    weights = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
    client.put("weights", weights)
    return lambda: client.call("quantize", x=weights, format="nf4")


def work(daemon, name, start, done):
    with daemon.client(name) as client:
        call = start(client)
        while not done.wait(random.uniform(0, 0.2)):
            call()


def main():
    done = threading.Event()
    works = [factorizing, training("base", 12 << 20), training("lr0.001", 4 << 20), quantizing]
    with tempfile.TemporaryDirectory() as folder, open_browser() as browser:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"clients": {k: {"memory": v} for k, v in QUOTAS.items()}}))
        saving = ["--state-dir", folder, "--snapshot-interval", "50"]
        daemon = Daemon("--config", config, "--memory", "4GiB", *saving)
        with ThreadPoolExecutor() as pool:
            try:
                pairs = zip(QUOTAS, works, strict=True)
                running = [pool.submit(work, daemon, *pair, done) for pair in pairs]
                size = {"width": 1120, "height": 680, "deviceScaleFactor": 1.5, "mobile": False}
                browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
                browser.get(daemon.url)
                time.sleep(SECONDS)
                browser.save_screenshot(ROOT / "docs/operate/status.png")
            finally:
                done.set()
        daemon.stop()
        for each in running:
            each.result()


if __name__ == "__main__":
    main()
