"""HTTPS, with certificates that are made here."""

import http.client
import os
import socket
import ssl
import subprocess
from contextlib import closing

import numd
import numpy as np
import pytest
from daemons import BUILD
from tenants import TOKENS, bearer, eventually, has_ended, start_box_fixture  # noqa: F401


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A folder with own.crt and other.crt, and their keys."""
    folder = tmp_path_factory.mktemp("pems")
    for name in ("own", "other"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command += f" -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=folder, capture_output=True, check=True)
    return folder


@pytest.fixture
def box(start_box, pems):
    tls = ["--tls-cert", pems / "own.crt", "--tls-key", pems / "own.key"]
    return start_box(*tls, "--max-body", "40MiB", "--header-timeout", "2")


def test_python_trusts_the_file_that_it_is_given(box, pems, monkeypatch):
    assert box.daemon.url.startswith("https://127.0.0.1:")
    x = np.arange(9 << 20, dtype=np.int32)
    client = box.client("a", ca_file=pems / "own.crt")
    client.put("x", x)
    assert np.array_equal(client.get("x"), x)
    for ca_file in (None, pems / "other.crt"):
        with pytest.raises(numd.ConnectionFailed, match="cannot trust"):
            box.client("a", ca_file=ca_file).info()
    with pytest.raises(ValueError, match="absent"):
        box.client("a", ca_file=pems / "absent")
    monkeypatch.setenv("NUMD_CA_FILE", str(pems / "own.crt"))
    assert box.client("b").name == "b"


def test_numctl_trusts_the_file_that_it_is_given(box, pems):
    def status(*words, **variables):
        command = [BUILD / "numctl", "--url", box.daemon.url, *words, "status"]
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        return done.returncode, done.stderr

    assert status("--token", TOKENS["a"], "--ca-file", pems / "own.crt") == (0, "")
    assert status(NUMD_TOKEN=TOKENS["a"], NUMD_CA_FILE=pems / "own.crt") == (0, "")
    assert "(unauthorized)" in status("--ca-file", pems / "own.crt")[1]
    assert "cannot trust" in status("--ca-file", pems / "other.crt")[1]
    assert "cannot trust" in status()[1]


@pytest.mark.parametrize(("who", "status"), [("a", 413), (None, 401)])
def test_an_early_refusal_reaches_a_caller_that_is_still_sending(box, pems, who, status):
    trust = ssl.create_default_context(cafile=pems / "own.crt")
    with closing(http.client.HTTPSConnection(*box.address, context=trust)) as connection:
        headers = bearer(who) | {"Content-Type": "application/x-npy"}
        connection.request("PUT", "/v1/buffers/x", bytes(41 << 20), headers)
        reply = connection.getresponse()
        assert reply.status == status and b"error" in reply.read()


def test_plain_http_and_a_stalled_handshake_get_nothing(box):
    stalled = box.connect()
    stalled.sendall(b"\x16\x03")
    with pytest.raises((http.client.HTTPException, socket.error)):
        box.ask("a", "GET", "/v1/info")
    eventually(lambda: has_ended(stalled))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tls-cert own.crt", "need each other"),
        ("--tls-cert absent --tls-key own.key", "--tls-cert absent: cannot open it"),
        ("--tls-cert own.crt --tls-key .", "--tls-key .: cannot read it"),
        ("--tls-cert own.key --tls-key own.key", "no CERTIFICATE"),
        ("--tls-cert own.crt --tls-key own.crt", "no PRIVATE KEY"),
        ("--tls-cert own.crt --tls-key other.key", "is not the key of"),
        ("--tls-cert own.crt --tls-key own.key --listen unix:s", "Unix socket"),
    ],
)
def test_bad_files_are_named(pems, flags, cause):
    command = [BUILD / "numd", "--listen", "127.0.0.1:0", "--backend", "cpu", *flags.split()]
    done = subprocess.run(
        command, cwd=pems, capture_output=True, text=True, check=False, timeout=60
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
