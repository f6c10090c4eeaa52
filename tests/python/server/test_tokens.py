"""Who is calling: the config, tokens and their rotation, and the guard against browsers."""

import json
import pickle
import socket
import subprocess

import numd
import numpy as np
import pytest
from daemons import BUILD
from tenants import (
    CLIENTS,
    TOKENS,
    eventually,
    has_ended,
    read_answer,
    start_box_fixture,  # noqa: F401
)

SECRET = TOKENS["a"]
MIB = 1 << 20


def one_client(**keys):
    return json.dumps({"clients": {"a": keys}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("[1]", "must look like"),
        ("{}", "must look like"),
        ('{"client": {}}', '"client"'),
        ('{"clients": {"a": {"token": ' + SECRET + "}}}", "line 1, column"),
        ('{"clients": {"a": {"token" "' + SECRET + '"}}}', "line 1, column 28"),
        ('{"clients": {"a": {}, "a": {}}}', "repeated"),
        (json.dumps({SECRET: 1}), "a key is not"),
        (json.dumps({"clients": {SECRET: "a"}}), "client number 1: it is a string"),
        (json.dumps({"clients": {"a b": {}}}), "its name"),
        (json.dumps({"clients": {"a": CLIENTS["a"], "b": CLIENTS["a"]}}), '"b": it repeats'),
        (one_client(token=[SECRET, SECRET]), "repeats"),
        (one_client(token=""), "16 to 256"),
        (one_client(token=SECRET[:15]), "16 to 256"),
        (one_client(token=SECRET * 9), "16 to 256"),
        (one_client(token=SECRET + " "), "without spaces"),
        (one_client(token=[]), "one or more"),
        (one_client(token=[SECRET, None]), "must be a string"),
        (one_client(tokens=SECRET), '"tokens"'),
        (one_client(**{SECRET: True}), "a key is not"),
        (one_client(memory=SECRET), "memory must be a size"),
        (one_client(memory=-1), "memory must be a size"),
        (one_client(priority=SECRET), '"high"'),
        (one_client(token=SECRET, admin="yes"), "true or false"),
        (one_client(admin=True), "needs a token"),
    ],
    ids=lambda value: value if len(value) < 16 else "",
)
def test_a_bad_config_is_explained_without_its_tokens(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    command = [BUILD / "numd", "--listen", "127.0.0.1:0", "--config", tmp_path / "config"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and SECRET[:8] not in done.stderr


def test_the_token_decides(start_box):
    box = start_box()
    client = box.client("a")
    assert pickle.loads(pickle.dumps(client)).name == client.name == "a"
    assert box.client("b", client="b").info()["client"] == "b"
    with pytest.raises(numd.Forbidden):
        box.client("b", client="a").info()
    with pytest.raises(numd.Unauthorized), numd.Client(box.daemon.url, client="a") as nameless:
        nameless.info()

    def status(authorization):
        return box.ask(None, "GET", "/v1/info", headers={"Authorization": authorization}).status

    assert status(f"bearer  {SECRET}") == 200
    near_misses = [SECRET[:-1], SECRET + "0", SECRET[:-1] + "x", "x" + SECRET[1:], "", SECRET * 20]
    assert {status(f"Bearer {token}") for token in near_misses} == {401}
    assert status(SECRET) == status(f"Basic {SECRET}") == 401
    assert SECRET not in box.log.readouterr().err


def test_a_stranger_learns_nothing_and_keeps_nothing(start_box):
    box = start_box()
    malformed = "/v1/buffers?prefix=%zz"  # In a path, libmicrohttpd 1.0 would refuse this itself.
    assert box.ask("a", "GET", malformed).code == "bad_request"
    asked = [
        box.ask(None, "GET", "/v1/info", headers={"X-Numd-Client": "a"}),
        box.ask(None, "GET", "/v1/info", headers={"X-Numd-Client": "no such name"}),
        box.ask(None, "GET", "/v1/info", headers={"X-Numd-Instance": "another"}),
        box.ask(None, "GET", "/v1/inf"),
        box.ask(None, "GET", malformed),
        box.ask(None, "PUT", "/v1/info"),
        box.ask(None, "PUT", "/v1/buffers/x", bytes(32 * MIB)),
    ]
    assert len({(each.status, each.body, tuple(each.headers)) for each in asked}) == 1
    assert asked[0].headers["WWW-Authenticate"].startswith("Bearer")
    assert box.ask(None, "GET", "/healthz").status == box.ask(None, "GET", "/readyz").status == 200

    connection = box.begin(None, "PUT", "/v1/buffers/x", length=100)
    assert read_answer(connection).code == "unauthorized"
    eventually(lambda: has_ended(connection))
    assert box.holdings() == {}


def test_with_tokens_any_address_and_any_host_will_do(start_box):
    box = start_box("--listen", "0.0.0.0:0")
    headers = {"Host": "gpu.example", "Origin": "https://lab.example"}
    assert box.ask("a", "GET", "/v1/info", headers=headers).status == 200


def test_rotation(start_box):
    box = start_box(clients={"a": CLIENTS["a"]})
    kept = box.begin("a", "PUT", "/v1/buffers/x?zeros=true&dtype=u8&shape=4")
    assert read_answer(kept).status == 201
    assert "reread" in box.reload({"a": {"token": [SECRET, TOKENS["b"]]}})
    assert box.client("a").name == box.client("b").name == "a"
    under_way = box.begin("a", "PUT", "/v1/buffers/x", length=3, headers={"Expect": "100-continue"})
    assert b" 100 " in under_way.recv(100)

    box.reload({"a": CLIENTS["b"]})
    assert read_answer(box.begin("a", "GET", "/v1/buffers/x", connection=kept)).status == 401
    under_way.sendall(b"[1]")
    assert read_answer(under_way).status == 401
    assert box.client("b").get("x").tolist() == [0] * 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (one_client(token=TOKENS["b"], priority="urgent"), "priority"),
        ('{"clients": {}}', "no tokens"),
        (one_client(memory="1GiB"), "no tokens"),
    ],
    ids=["empty", "wrong", "no clients", "no tokens"],
)
def test_a_bad_reload_changes_nothing(start_box, text, cause):
    box = start_box()
    logged = box.reload(text)
    assert "stays in force" in logged and cause in logged
    assert box.client("b").name == "b"
    assert box.ask(None, "GET", "/v1/info").status == 401


def test_a_lowered_quota_refuses_more_and_loses_nothing(start_box, tmp_path):
    box = start_box("--state-dir", tmp_path / "state")
    client, x = box.client("a"), np.arange(MIB, dtype=np.float32)
    client.put("x", x)
    client.put("y", x)
    box.reload(CLIENTS | {"a": CLIENTS["a"] | {"memory": "1MiB", "priority": "high"}})
    assert client.info().items() >= {"memory_limit": MIB, "priority": "high"}.items()
    for refused in (x[:1], np.zeros(20 * MIB, np.uint8)):
        with pytest.raises(numd.QuotaExceeded) as caught:
            client.put("z", refused)
        assert (caught.value.used, caught.value.limit) == (8 * MIB, MIB)

    assert box.ask("a", "POST", "/v1/snapshots").status == 200
    assert np.array_equal(client.get("x"), x)
    client.delete("x")
    client.delete("y")
    assert client.cholesky([[4.0]]).tolist() == [[2]]


def test_a_config_without_tokens_sets_quotas_and_can_gain_tokens(start_box):
    box = start_box("--memory", "8MiB", clients={"a": {"memory": 4096}, "b": {"memory": "1TiB"}})
    limits = [box.daemon.client(name).info()["memory_limit"] for name in ("a", "b", "c")]
    assert limits == [4096, 8 * MIB, 8 * MIB]
    box.daemon.client("a").put("x", [1])
    assert box.ask(None, "DELETE", "/v1/clients/a").status == 204
    box.reload(CLIENTS)
    assert box.ask(None, "GET", "/v1/clients").status == 401


PAGES = {
    "another site": ({"Origin": "https://other.example"}, 403),
    "another port": ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
    "a sandboxed frame": ({"Origin": "null"}, 403),
    "an image": ({"Sec-Fetch-Site": "cross-site"}, 403),
    "a link": ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    "a neighbour": ({"Sec-Fetch-Site": "same-site"}, 403),
    "rebound": ({"Host": "other.example:7878", "Sec-Fetch-Site": "same-origin"}, 403),
    "like localhost": ({"Host": "localhost.other.example"}, 403),
    "like an address": ({"Host": "127.0.0.1.other.example"}, 403),
    "its own page": ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 201),
    "typed": ({"Host": "LOCALHOST.", "Sec-Fetch-Site": "none"}, 201),
    "IPv6": ({"Host": "[::1]:7878", "Sec-Fetch-Site": "same-origin"}, 201),
}


@pytest.mark.parametrize(("headers", "status"), PAGES.values(), ids=PAGES)
def test_without_tokens_only_its_own_pages_are_served(start_box, headers, status):
    box = start_box(clients={})
    assert box.ask(None, "PUT", "/v1/buffers/x", [1], headers).status == status
    assert len(box.daemon.client("default").buffers()) == (status == 201)


def test_insecure_allows_a_proxys_host_but_no_other_site(start_box):
    box = start_box("--insecure", clients={})
    own = {"Host": "gpu.example", "Origin": "https://gpu.example"}
    assert box.ask(None, "GET", "/v1/info", headers=own).status == 200
    assert (
        box.ask(None, "GET", "/v1/info", headers=own | {"Origin": "https://x.example"}).status
        == 403
    )
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert box.ask(None, "GET", "/healthz", headers=link).status == 200


def test_a_unix_socket_takes_any_host(start_box, tmp_path):
    box = start_box("--listen", f"unix:{tmp_path}/s", clients={})
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{tmp_path}/s")
        box.begin(None, "GET", "/v1/info", headers={"Host": "numd"}, connection=connection)
        assert read_answer(connection).status == 200
