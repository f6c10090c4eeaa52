"""Ctrl-C and timeouts end a call whose tensors are large enough to travel through temporaries.

Each call here would take many minutes, so a test in which it ran on would time out.
"""

import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import numd
import numpy as np
import pytest
from daemons import BUILD
from relay import Relay
from snapshot_files import wait_until

pytestmark = pytest.mark.large

PATIENCE_SECONDS = 30
PRODUCT = """
import numd, numpy as np, os, sys
client = numd.Client(sys.argv[1], client=sys.argv[2])
indices, b = client.buffer("indices"), client.buffer("b")
operands = dict(rows=indices, columns=indices, values=np.load("values.npy"), b=b, out_rows=1)
"""
FORK = """
operands["values"] = indices  # so that no connection is opened after the fork
if not os.fork():
    os._exit(len(sys.stdin.read()))
"""


@pytest.fixture
def own(start_daemon, tmp_path, monkeypatch):
    """A client that has all the operands of an endless product but values.npy, of 16 MiB."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMD_STAGING", "0")  # A staging area would need no temporaries.
    daemon = start_daemon("--backend", "cpu")
    client = daemon.client(timeout=PATIENCE_SECONDS)
    client.zeros("indices", 1 << 22, "i32")
    client.zeros("b", (1, 1 << 20), "f32")
    np.save("values.npy", np.zeros(1 << 22, np.float32))
    yield client
    daemon.kill()


@contextmanager
def interrupted(command, has_begun):
    """Ends the command with Ctrl-C. A child that it has forked lasts until the block ends."""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(has_begun)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_SECONDS) == -signal.SIGINT
            yield
        finally:
            process.kill()


def python(script, *arguments):
    return [sys.executable, "-c", script, *arguments]


def command_for(caller, url, client, store=None):
    if caller == "numctl":
        words = ["call", "spmm", "rows=@indices", "columns=@indices", "values=values.npy", "b=@b"]
        words += ["out_rows=1", f"store.y={store}"] if store else ["out_rows=1"]
        return [BUILD / "numctl", "--url", url, "--client", client.name, *words]
    call = f"client.call('spmm', **operands, store={store!r})"
    return python(PRODUCT + (FORK if caller == "forking" else "") + call, url, client.name)


@pytest.fixture
def between(own):
    """A relay to its daemon, which shows when the product has been asked for."""
    with closing(Relay(own)) as relay:
        yield relay


def names(client):
    return [buffer.name for buffer in client.buffers()]


@pytest.mark.parametrize("caller", ["python", "forking", "numctl"])
def test_ctrl_c_cancels_the_call_and_deletes_its_temporaries(own, between, caller):
    with interrupted(command_for(caller, between.url, own), lambda: between.count("/spmm")):
        assert names(own) == ["b", "indices"]


@pytest.mark.parametrize("caller", ["python", "numctl"])
def test_ctrl_c_does_not_wait_for_a_call_that_stores(own, between, caller):
    command = command_for(caller, between.url, own, store="y")
    staged = own.info()["memory_used"] + np.load("values.npy").nbytes

    def is_running():
        return between.count("/spmm") and own.info()["memory_used"] > staged

    with interrupted(command, is_running):
        assert between.count("DELETE /v1/buffers/.libnumd") == 1
        with pytest.raises(numd.ConnectionFailed, match="timed out"):  # the call runs on
            numd.Client(own.url, client=own.name, timeout=1).buffers()


def test_ctrl_c_leaves_no_part_of_a_file(numctl, client, tmp_path):
    client.put("x", np.random.default_rng(0).standard_normal((4096, 4096)))
    (tmp_path / "x.csv").write_text("old")

    def is_writing():
        with suppress(FileNotFoundError):  # numctl first tries whether it can make one
            return any(draft.stat().st_size for draft in tmp_path.glob("x.csv.*"))

    with interrupted([*numctl.command, "get", "x", "-o", tmp_path / "x.csv"], is_writing):
        assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_timeout_cancels_the_call_and_deletes_its_temporaries(own):
    indices, values = own.buffer("indices"), np.load("values.npy")
    impatient = numd.Client(own.url, client=own.name, timeout=2)
    with pytest.raises(numd.ConnectionFailed, match="timed out"):
        impatient.call(
            "spmm", rows=indices, columns=indices, values=values, b=own.buffer("b"), out_rows=1
        )
    wait_until(lambda: names(own) == ["b", "indices"])


def test_ctrl_c_reaches_the_calls_of_other_threads(own, between):
    """A Cluster calls its daemons in this way."""
    call = "numd._stripes.run(lambda _: client.call('spmm', **operands), range(3), 3)"
    script = f"{PRODUCT}operands['values'] = client.put('values', operands['values'])\n{call}"
    with interrupted(python(script, between.url, own.name), lambda: between.count("/spmm") == 3):
        assert names(own) == ["b", "indices", "values"]
