"""docker/haproxy.cfg under real HAProxy, before real daemons."""

import json
import os
import secrets
import signal
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import numpy as np
import pytest
from daemons import PATIENCE_SECONDS, ROOT, numd
from owners import Owner
from programs import ENVIRONMENT, free_port, needs
from scaling_page import example
from tenants import answer_of, eventually, read_answer

COMMAND = "exec haproxy -f docker/haproxy.cfg"
pytestmark = needs("haproxy")

# With a spread of 2. A change here would part every user's clients from their state.
HOMES = {"default": 1, "lab-a": 1, "lab-b": 0, "lab-c": 1, "rank-0": 1, "rank-1": 0, "Alice": 0}
ON_0, ON_1 = "lab-b", "lab-a"


def environment(settings):
    named = {f"NUMD_PROXY_{key.upper()}": str(value) for key, value in settings.items()}
    return ENVIRONMENT | named


class Proxy:
    def __init__(self, port, cleanup):
        self.address, self.url = ("127.0.0.1", port), f"http://127.0.0.1:{port}"
        self._cleanup = cleanup

    def connect(self):
        connection = HTTPConnection(*self.address, timeout=PATIENCE_SECONDS)
        return self._cleanup.enter_context(closing(connection))

    def ask(self, name, path="/v1/info", headers=None, connection=None):
        fields = ({"X-Numd-Client": name} if name else {}) | (headers or {})
        with closing(HTTPConnection(*self.address, timeout=PATIENCE_SECONDS)) as own:
            (connection or own).request("GET", path, headers=fields)
            return answer_of((connection or own).getresponse())

    def client(self, name=None, **settings):
        return self._cleanup.enter_context(numd.Client(self.url, client=name, **settings))

    def homes(self):
        return {name: int(self.ask(name).headers["x-numd-daemon"]) for name in HOMES}

    def is_listening(self):
        with suppress(ConnectionError):
            return self.ask(None, "/healthz").status == 200


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def shell(cleanup):
    """shell(command, variables) runs it until the test ends."""

    def run(command, variables, cwd=ROOT):
        process = subprocess.Popen(
            ["bash", "-c", command], env=variables, cwd=cwd, start_new_session=True
        )
        cleanup.enter_context(process)
        cleanup.callback(os.killpg, process.pid, signal.SIGTERM)

    return run


@pytest.fixture
def start_proxy(shell, cleanup):
    """start_proxy(*daemons, **settings) gives a Proxy. `spread` is NUMD_PROXY_SPREAD, and so on."""

    def start(*daemons, command=COMMAND, **settings):
        port = free_port()
        listed = {f"daemon_{i}": d.url.removeprefix("http://") for i, d in enumerate(daemons)}
        shell(
            command, environment({"spread": 2} | listed | settings | {"bind": f"127.0.0.1:{port}"})
        )
        proxy = Proxy(port, cleanup)
        eventually(proxy.is_listening)
        return proxy

    return start


@pytest.fixture
def pair(keeping, start_daemon):
    return start_daemon(), keeping()


@pytest.fixture
def proxy(start_proxy, pair):
    return start_proxy(*pair)


def holders(daemons, name):
    def holds(daemon):
        with daemon.client(name) as direct:
            return bool(direct.buffers())

    return [number for number, daemon in enumerate(daemons) if holds(daemon)]


def assert_unavailable(answer):
    assert (answer.status, answer.code) == (503, "unavailable")
    assert (answer.headers["retry-after"], answer.headers["content-type"]) == (
        "1",
        "application/json",
    )


def test_each_clients_buffers_are_on_one_daemon(proxy, pair):
    for name, home in HOMES.items():
        for number in range(3):
            proxy.client(name).put(f"x{number}", [number])
        assert len(proxy.client(name).buffers()) == 3
        assert holders(pair, name) == [home]
    assert proxy.homes() == HOMES
    assert len(proxy.ask(None, "/v1/buffers").json["buffers"]) == 3  # default's


def test_a_kept_connection_can_change_its_client(proxy):
    kept, instances, sockets = proxy.connect(), {}, set()
    for name in [ON_0, ON_1] * 3:
        answer = proxy.ask(name, connection=kept)
        assert answer.json["client"] == name
        instances.setdefault(answer.headers["x-numd-instance"], set()).add(name)
        sockets.add(kept.sock)
    assert list(instances.values()) == [{ON_0}, {ON_1}]
    assert len(sockets) == 1


def test_a_daemon_that_is_down_fails_only_its_own_clients(proxy, pair):
    for name in HOMES:
        proxy.client(name).put("x", [1])
    stranded = proxy.client(ON_1)
    stranded.info()

    pair[1].stop()
    for name, home in HOMES.items():
        if home == 1:
            assert_unavailable(proxy.ask(name))
            assert holders(pair[:1], name) == []
        else:
            assert proxy.client(name).get("x") == [1]
    with pytest.raises(numd.Unavailable, match="daemon 1"):
        stranded.put("large", np.zeros(1 << 20))
    assert_unavailable(proxy.ask(ON_1, "/readyz"))

    pair[1].start()
    eventually(lambda: proxy.ask(ON_1).status == 200)
    with pytest.raises(numd.Restarted):
        stranded.get("x")
    stranded.accept_restart()
    assert stranded.get("x") == [1]


def test_errors_under_v2_are_in_that_protocols_form(start_proxy, start_daemon):
    gone = start_daemon()
    gone.stop()
    proxy = start_proxy(gone, spread=1)
    down = proxy.ask(ON_0, "/v2/models/cholesky").json
    assert (down["code"], down["error"][:9]) == ("unavailable", "daemon 0,")
    unnamed = proxy.ask(None, "/v2", {"Authorization": "Bearer plain"}).json
    assert (unnamed["code"], unnamed["error"][:10]) == ("bad_request", "this proxy")
    assert_unavailable(proxy.ask(ON_0, "/v2x"))


def test_nobody_moves_once_the_health_checks_have_noticed(start_proxy, pair, capfd):
    for down in (0, 1):
        pair[down].stop()
        proxy, logged = start_proxy(*pair), []

        def has_noticed(down=down, logged=logged):
            logged.append(capfd.readouterr().out)
            return f"numd/{down} is DOWN" in "".join(logged)

        eventually(has_noticed)
        statuses = {name: proxy.ask(name).status for name in HOMES}
        assert statuses == {name: 503 if home == down else 200 for name, home in HOMES.items()}
        assert_unavailable(proxy.ask((ON_0, ON_1)[down]))
        assert [proxy.ask(None, path).status for path in ("/healthz", "/readyz")] == [200, 200]
        pair[down].start()


def test_the_proxy_is_alive_but_unready_without_daemons(start_proxy, start_daemon):
    gone = start_daemon()
    gone.stop()
    proxy = start_proxy(gone, spread=1)
    eventually(lambda: proxy.ask(None, "/readyz").status != 200)
    assert_unavailable(proxy.ask(None, "/readyz"))
    assert proxy.ask(None, "/healthz").json == {"status": "ok"}


def test_an_added_daemon_gets_only_the_clients_in_the_map(start_proxy, pair, daemon, tmp_path):
    places = tmp_path / "clients.map"
    places.write_text(example("# client") + "misplaced 5\n")
    proxy = start_proxy(*pair, daemon, map=places)
    assert proxy.homes() == HOMES | {"lab-c": 2}
    with daemon.client() as direct:
        assert proxy.client("lab-c").instance() == direct.instance()
    assert_unavailable(proxy.ask("misplaced"))


def test_tokens_lead_to_their_clients_daemon(start_proxy, start_daemon, tmp_path):
    old, new, plain = (start + secrets.token_hex(16) for start in (f"{ON_1}.", f"{ON_1}.", ""))
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"clients": {ON_1: {"token": [old, new, plain]}}}))
    proxy = start_proxy(start_daemon("--config", config), start_daemon("--config", config))

    proxy.client(token=old).put("x", [1])
    assert proxy.client(token=new).get("x") == [1]
    assert proxy.client(ON_1, token=plain).get("x") == [1]
    with pytest.raises(numd.BadRequest, match="send X-Numd-Client"):
        proxy.client(token=plain).get("x")
    with pytest.raises(numd.Forbidden):
        proxy.client(ON_0, token=old).put("x", [2])
    with pytest.raises(numd.Unauthorized):
        proxy.client(token=f"{ON_1}.{plain}").get("x")
    assert proxy.ask(None).status == 401
    assert [proxy.ask(name, "/readyz").status for name in (None, ON_0, ON_1)] == [200] * 3


def test_the_daemons_own_checks_still_hold(proxy):
    assert proxy.ask(ON_0, headers={"Host": "localhost"}).status == 200
    assert proxy.ask(ON_0, headers={"Origin": proxy.url}).status == 200
    assert proxy.ask(ON_0, headers={"Host": "rebound.example"}).code == "forbidden"
    assert proxy.ask(ON_0, headers={"Origin": "http://other.example"}).code == "forbidden"
    assert proxy.ask(f"{ON_0}, {ON_1}").status == 400


def test_large_tensors_pass_striped_or_whole(proxy, pair):
    x = np.arange(3 << 20, dtype=np.float64)
    for connections in (8, 1):
        client = proxy.client(ON_1, connections=connections)
        assert np.array_equal(client.get(client.put("x", x + connections)), x + connections)
    assert holders(pair, ON_1) == [1]


def test_a_refusal_does_not_wait_for_the_body(proxy):
    with socket.create_connection(proxy.address, PATIENCE_SECONDS) as connection:
        head = f"PUT /v1/buffers/x HTTP/1.1\r\nHost: localhost\r\nContent-Length: {1 << 40}\r\n\r\n"
        connection.sendall(head.encode())
        assert read_answer(connection).code == "too_large"


def test_workers_wait_for_each_other_and_hear_of_a_crash(proxy, pair):
    client = proxy.client(ON_1)
    w = client.put("w", [1], dtype="f32")
    client.define_optimizer("run", "sgd", [w], lr=1, workers=2)

    def step(worker):
        return client.optimizer("run").step({w: [2 * worker]}, worker=worker)

    with ThreadPoolExecutor() as threads:
        assert [result.step for result in threads.map(step, (0, 1))] == [1, 1]
    assert client.get(w) == [0]

    waiting, idle = proxy.connect(), client.info()["memory_used"]
    body = json.dumps({"grads": {"w": [1]}, "worker": 0, "step": 2})
    waiting.request("POST", "/v1/optimizers/run/step", body, {"X-Numd-Client": ON_1})
    eventually(lambda: client.info()["memory_used"] > idle)
    pair[1].kill()
    answer = answer_of(waiting.getresponse())
    assert (answer.status, answer.code) == (502, "connection_failed")


def test_missing_settings_are_named():
    done = subprocess.run(
        COMMAND,
        shell=True,
        cwd=ROOT,
        env=environment({}),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 1
    assert "set NUMD_PROXY_DAEMON_0" in done.stderr


def test_the_commands_in_the_manual(shell, start_proxy, tmp_path):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    waits = "trap wait TERM; wait"
    shell(
        example("--device", *addresses) + waits, environment({}) | {"NUMD_BACKEND": "cpu"}, tmp_path
    )
    proxy = start_proxy(command=example("haproxy -f", *addresses))
    eventually(lambda: all(proxy.ask(name).status == 200 for name in HOMES))
    proxy.client(ON_1).put("x", [1])
    proxy.client(ON_1).snapshot()
    assert [path.parent.name for path in tmp_path.glob("*/*.safetensors")] == ["gpu1"]


def test_a_death_behind_the_proxy_is_seen(proxy):
    owner, other = Owner(proxy, ON_1), Owner(proxy, ON_1)
    owner.hold()
    owner.open()
    owner.die()
    other.open()


def test_a_trainer_waits_through_a_restart_behind_the_proxy(proxy, pair):
    torch = pytest.importorskip("torch")
    from numd.torch import SGD

    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.ones(3)
    optimizer = SGD([weight], lr=1, momentum=1, client=proxy.client(ON_1), transport="send")
    optimizer.step()
    pair[1].stop()
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(optimizer.step)
        eventually(lambda: proxy.ask(ON_1).status == 503)
        pair[1].start()
        stepping.result()
    assert weight.tolist() == [-3] * 3
    optimizer.discard()


def serve_names(server, addresses):
    """Stands in for a cluster's DNS, until an empty datagram. `addresses` is by first label.

    Each of those names also has an IPv6 address, ::1, on which no daemon listens.
    """
    while True:
        query, asker = server.recvfrom(512)
        if not query:
            return
        question = query[12 : query.index(0, 12) + 5]
        address = addresses.get(question[1 : 1 + question[0]].decode())
        record = b""
        if address and question.endswith(struct.pack("!HH", 1, 1)):  # type A
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address)
        elif address:
            record = struct.pack("!HHHIH", 0xC00C, 28, 1, 1, 16) + (1).to_bytes(16, "big")
        counts = struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
        server.sendto(query[:2] + counts + question + record, asker)


def test_follows_pods_to_their_new_addresses(start_proxy, start_daemon, cleanup):
    server, pods = cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM)), {}
    server.bind(("127.0.0.1", 0))
    thread = threading.Thread(target=serve_names, args=(server, pods))
    thread.start()
    cleanup.callback(thread.join)
    cleanup.callback(server.sendto, b"", server.getsockname())

    port = free_port()
    lines = example("cluster.local").replace("7878", str(port)).split()
    settings = dict(line.removeprefix("NUMD_PROXY_").lower().split("=") for line in lines)
    proxy = start_proxy(**settings | {"dns": f"127.0.0.1:{server.getsockname()[1]}"})
    assert_unavailable(proxy.ask(ON_1))

    for address in ("127.0.0.2", "127.0.0.3"):
        pod = start_daemon("--listen", f"{address}:{port}")
        pods["numd-1"] = address
        eventually(lambda: proxy.ask(ON_1).status == 200)
        assert_unavailable(proxy.ask(ON_0))
        pod.stop()
