"""Settings, kept connections, and what happens when they break."""

import copy
import multiprocessing
import pickle
import shutil
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numd
import numpy as np
import pytest
from numd._connections import is_readable
from numd._owner import Claim
from numpy.testing import assert_array_equal
from relay import Relay

# What these daemons are for does not depend on the back end, and this one starts at once.
CPU = ("--backend", "cpu")


def test_numpy_alone_is_imported(client):
    script = (
        "import sys, numd; factor = numd.Client(sys.argv[1]).cholesky([[4]]);"
        "print(factor.item(), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, client.url]) == b"2.0 False\n"


def test_settings_come_from_the_environment(relay, monkeypatch):
    heads = []
    relay.before_request = heads.append
    monkeypatch.setenv("NUMD_URL", relay.url + "/")
    monkeypatch.setenv("NUMD_CLIENT", "from-environment")
    monkeypatch.setenv("NUMD_TOKEN", "sesame")
    with numd.Client() as client:
        assert client.info()["client"] == "from-environment"
    assert "Authorization: Bearer sesame" in heads[0]
    assert b"sesame" not in pickle.dumps(client) and "sesame" not in repr(client)


@pytest.mark.parametrize(
    "settings",
    [
        {"url": "127.0.0.1:1"},
        {"url": "unix:"},
        {"url": "http://127.0.0.1:port"},
        {"client": "a\r\nb"},
        {"token": "a\nb"},
        {"timeout": 0},
        {"connections": 0},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ValueError):
        numd.Client(**settings)


def test_copies_reach_the_same_buffers(client):
    client.put("x", [7])
    for twin in (copy.deepcopy(client), pickle.loads(pickle.dumps(client))):
        assert twin.get("x").tolist() == [7]


def test_unix_socket(start_daemon, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    client = start_daemon(*CPU, "--listen", f"unix:{path}").client()
    assert client.url == f"unix:{path}"
    assert client.cholesky([[9]]).item() == 3


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_verifies_the_certificate(daemon, client, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(Relay(daemon, tls)) as relay:
        with pytest.raises(numd.ConnectionFailed, match="certificate"):
            numd.Client(relay.url).info()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        secure, x = numd.Client(relay.url, client=client.name), np.arange(300_000.0)
        assert_array_equal(secure.get(secure.put("x", x)), x)
        assert relay.accepted == 2
        # Session tickets must not pass for the reply to a held request.
        claim = Claim(secure, "/v1/optimizers/held/owner", {})
        assert not is_readable(claim._owner.heartbeat._held, 0.2)
        claim.release()


def test_one_connection_serves_successes_and_errors(relay, relayed):
    for _ in range(3):
        relayed.delete(relayed.put("x", relayed.cholesky([[4]])))
        with pytest.raises(numd.NotFound):
            relayed.get("x")
    assert relay.accepted == 1


def round_trips(client, number):
    for turn in range(20):
        assert client.get(client.put(f"x{number}", [number, turn])).tolist() == [number, turn]


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(round_trips, [client] * 8, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_connection(relay, relayed):
    child = multiprocessing.get_context("fork").Process(target=round_trips, args=[relayed, 1])
    child.start()
    round_trips(relayed, 0)
    child.join()
    assert (child.exitcode, relay.accepted) == (0, 2)


def test_a_connection_closed_while_idle_goes_unnoticed(relay, relayed):
    relayed.put("x", [[16.0]])
    relay.hang_up()
    relayed.cholesky(relayed.buffer("x"), store="x")
    relay.hang_up()
    relayed.delete("x")
    assert relay.count("POST") == relay.count("DELETE") == 1


def test_only_a_harmless_request_is_resent(client, relay, relayed):
    relay.cut_reply("POST")
    assert relayed.cholesky([[4]]).item() == 2

    x = relayed.put("x", [[16.0]])
    relay.cut_reply("POST")
    with pytest.raises(numd.ConnectionFailed, match="whole or not at all"):
        relayed.cholesky(x, store="x")
    assert client.get("x").item() == 4


def test_a_reply_that_breaks_off(relay, relayed):
    relayed.put("x", np.ones(1000))
    for fetch in (lambda: relayed.get("x"), relayed.get_many):
        relay.cut_reply("GET", after=4000)
        with pytest.raises(numd.ConnectionFailed, match="broke off"):
            fetch()
        assert_array_equal(relayed.get("x"), np.ones(1000))


def test_a_reply_that_breaks_off_in_its_head_does_not_pass_for_an_empty_one(relay, relayed):
    x = relayed.put("x", [[1.0]])
    for length in range(0, 120, 7):
        relay.cut_reply("POST", after=length)
        with pytest.raises(numd.ConnectionFailed):
            relayed.cholesky(x, store="x")


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = numd.Client(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
        with pytest.raises(numd.ConnectionFailed, match="timed out"):
            client.info()


def test_an_error_that_is_not_numds(client):
    with pytest.raises(numd.BadReply) as caught:
        client.buffers("x" * 300_000)
    assert caught.value.status in (414, 431)


def test_a_restart_is_noticed_until_it_is_accepted(start_daemon):
    daemon = start_daemon(*CPU)
    client = daemon.client()
    client.put("x", [1])
    daemon.kill()
    with pytest.raises(ConnectionError, match="cannot connect") as caught:
        client.info()
    assert pickle.loads(pickle.dumps(caught.value)).code == "connection_failed"

    daemon.start()
    for length in (1, 100_000, 1_000_000):
        with pytest.raises(numd.Restarted, match="accept_restart"):
            client.put("x", np.zeros(length))
    client.accept_restart()
    assert client.buffers() == []
    daemon.restart()
    with pytest.raises(numd.Restarted):
        client.info()
