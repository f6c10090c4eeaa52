"""The example, killed in mid-run and run again."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

EXAMPLE = Path(__file__).resolve().parents[3] / "clients/python/examples/train_gpt2.py"


@pytest.mark.large
def test_carries_on_after_a_kill(start_daemon, device, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # its threads would spin against the daemon's
    command = [sys.executable, EXAMPLE, "--url", start_daemon().url, "--device", device]
    command += ["--batch", "2", "--context", "32", "--steps", "100000", "--every", "8"]

    def live(steps):
        """The step that it starts from, and each later one's loss."""
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            lines = [process.stdout.readline() for _ in range(1 + steps)]
            process.kill()
            lines += process.stdout.readlines()
        start = re.match(r"from step (\d+); map", lines[0])[1]
        losses = re.findall(r"step (\d+) loss (.*)\n", "".join(lines))
        return int(start), {int(step): float(loss) for step, loss in losses}

    start, first = live(21)
    assert start == 0
    start, second = live(8)
    assert start % 8 == 0 and max(first) - 8 <= start <= max(first)
    assert min(second) == start + 1
    assert second[start + 1] < first[1] - 0.25  # Untrained weights would give about the same loss.
    for step in first.keys() & second.keys():
        assert second[step] == pytest.approx(first[step], abs=0 if device == "cpu" else 0.02)
