"""No route shows or changes what another client holds, and an admin can free it."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import numd
import numpy as np
import pytest
from daemons import ROOT
from safetensors.numpy import save
from tenants import CLIENTS, eventually, read_answer, start_box_fixture  # noqa: F401

ASYNC = {"Prefer": "respond-async"}
RAW = {"Accept": "application/octet-stream"}
FILE = {"Accept": "application/x-safetensors"}
HIDDEN = {"buffer": "hidden"}
OWNER = {"X-Numd-Owner": "hidden"}
ONE = {"op": "fill", "out_shape": [1]}
WEIGHTS = np.array([[31337.5, 0], [0, 31337.5]], np.float32)
MIB = 1 << 20


def furnish(box, who):
    """Gives the client one of everything, all named "hidden", and returns its failed job."""
    client = box.client(who)
    client.put("hidden", WEIGHTS, mappable=True)
    client.define_optimizer("hidden", "adam", ["hidden"], lr=0).step({"hidden": WEIGHTS})
    client.define_pruner("hidden", 4, 2).add(WEIGHTS.ravel())
    box.ask(who, "PUT", "/v1/owners/hidden")
    box.ask(who, "PUT", "/v1/runs/hidden", headers=OWNER)
    taken = "/v1/runs/hidden/checkpoints?step=1&wait=true"
    assert box.ask(who, "POST", taken, save({"hidden": WEIGHTS}), OWNER).status == 200
    job = box.ask(who, "POST", "/v1/ops/cholesky", {"a": [[-1]]}, ASYNC).json["job"]
    assert box.ask(who, "POST", "/v1/sync").json == {"failed": [job]}
    return job


def everything(box, who):
    paths = ["info", "buffers", "optimizers", "pruners", "optimizers/hidden/state?return=params"]
    paths.append("runs/hidden/checkpoint")
    seen = [box.ask(who, "GET", f"/v1/{path}").body for path in paths]
    seen.append(box.ask(who, "GET", "/v1/runs/hidden").json["owner"]["host"])
    seen.append(box.ask(who, "GET", "/v1/buffers/hidden").headers["ETag"])
    return [*seen, box.ask(who, "POST", "/v1/sync").body]


def requests(job, state):
    """For each route, what another client might try: the status that it gets, the path's open part
    and query, then the body and headers. Those that create "hidden" for it come last."""
    return {
        "GET /v1/info": [(200, "")],
        "GET /v1/ops": [(200, "")],
        "GET /v1/buffers": [(200, ""), (200, "?prefix=hid"), (200, "", None, FILE)],
        "GET /v1/buffers/*": [(404, f"hidden{q}") for q in ("", "?view=info", "?view=map")]
        + [(404, "a/hidden"), (400, "..%2Fa%2Fhidden")],
        "PATCH /v1/buffers/*": [(404, "hidden?offset=0", bytes(4))],
        "DELETE /v1/buffers/*": [(404, "hidden")],
        "POST /v1/ops/*": [(404, "cholesky?a=@hidden"), (404, "cholesky", {"a": HIDDEN})],
        "POST /v1/programs": [
            (404, "", {"calls": [{"op": "cholesky", "a": HIDDEN, "as": "l"}], "return": ["l"]}),
            (404, "", {"inputs": {"a": HIDDEN}, "calls": [ONE], "return": ["a"]}),
        ],
        "GET /v1/jobs/*": [(404, job)],
        "DELETE /v1/jobs/*": [(404, job), (404, f"{job}?cancel=true")],
        "POST /v1/sync": [(200, "")],
        "POST /v1/staging": [(201, "?bytes=1"), (409, "?bytes=1", None, {"X-Numd-Staging": job})],
        "GET /v1/optimizers": [(200, "")],
        "GET /v1/optimizers/*": [(404, "hidden")],
        "PUT /v1/optimizers/*": [(404, "hidden", {"algorithm": "adam", "params": ["hidden"]})],
        "PUT /v1/optimizers/*/groups": [(404, "hidden", {"groups": [{"params": ["hidden"]}]})],
        "DELETE /v1/optimizers/*": [(404, "hidden")],
        "DELETE /v1/optimizers/*/waiting": [(404, "hidden?worker=0")],
        "POST /v1/optimizers/*/step": [(404, "hidden", {"grads": {"hidden": HIDDEN}})],
        "PUT /v1/optimizers/*/gate": [(404, "hidden", None, OWNER)],
        "GET /v1/optimizers/*/state": [(404, "hidden")],
        "PUT /v1/optimizers/*/state": [(404, "hidden", state)],
        "PUT /v1/optimizers/*/owner": [(404, "hidden", None, OWNER)],
        "DELETE /v1/optimizers/*/owner": [(204, "hidden", None, OWNER)],
        "GET /v1/runs": [(200, "")],
        "GET /v1/runs/*": [(404, "hidden")],
        "PUT /v1/runs/*": [(404, "hidden", None, OWNER)],
        "DELETE /v1/runs/*": [(404, "hidden", None, OWNER)],
        "DELETE /v1/runs/*/owner": [(204, "hidden", None, OWNER)],
        "POST /v1/runs/*/checkpoints": [(412, "hidden?step=1", save({"x": np.zeros(1)}), OWNER)],
        "GET /v1/runs/*/checkpoint": [(404, "hidden"), (404, "hidden?view=info")],
        "POST /v1/runs/*/restore": [(404, "hidden", {"return": ["hidden"]})],
        "DELETE /v1/owners/*": [(204, "hidden")],
        "GET /v1/pruners": [(200, "")],
        "GET /v1/pruners/*": [(404, "hidden")],
        "DELETE /v1/pruners/*": [(404, "hidden")],
        "POST /v1/pruners/*/gradients": [(404, "hidden", {"gradients": [1, 2, 3, 4]})],
        "POST /v1/pruners/*/prune": [(404, "hidden", {"weights": [1, 2, 3, 4], "sparsity": 0.5})],
        "POST /v1/pruners/*/solve": [(404, "hidden", {"b": [1, 2, 3, 4]})],
        "POST /v1/pruners/*/terms": [(404, "hidden")],
        "GET /v1/clients": [(403, "")],
        "DELETE /v1/clients/*": [(403, "a"), (403, "b"), (403, "absent")],
        "PUT /v1/owners/*": [(200, "hidden")],
        "PUT /v1/pruners/*": [
            (404, "p", {"size": 4, "m": 1, "mask": HIDDEN}),
            (201, "hidden", {"size": 1, "m": 1}),
        ],
        "PUT /v1/buffers/*": [
            (404, "x", HIDDEN),
            (404, "x?move=true", HIDDEN),
            (201, "hidden", [1]),
        ],
        "POST /v1/buffers": [(200, "", save({"hidden": np.zeros(3)}))],
        "POST /v1/snapshots": [(200, "")],
    }


def walk(job, state):
    for route, tries in requests(job, state).items():
        method, pattern = route.split()
        for status, filling, *rest in tries:
            name, mark, query = filling.partition("?")
            path = pattern.replace("*", name) + mark + query
            yield status, (method, path, *rest)


def files_under(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_walk_covers_every_route():
    # The other protocols have tests of their own, and no routes that name what a client holds.
    others = {"inference", "metrics", "openapi", "status"}
    files = [file for file in ROOT.glob("server/http/routes/*.c") if file.stem not in others]
    source = "".join(file.read_text() for file in files)
    rows = re.findall(r'\{"([A-Z]+)", "(/[^"]*)"', source)
    routes = {f"{method} {path}".replace("{name}", "*") for method, path in rows}
    assert routes == {*requests("", b""), "GET /healthz", "GET /readyz"}


def test_no_route_shows_or_changes_another_clients(start_box, tmp_path):
    box = start_box("--state-dir", tmp_path / "state")
    job = furnish(box, "a")
    assert box.ask("a", "POST", "/v1/snapshots").status == 200
    saved = files_under(tmp_path / "state")
    state = box.ask("a", "GET", "/v1/optimizers/hidden/state").body
    before = everything(box, "a")

    for status, request in walk(job, state):
        assert box.ask(None, *request).code == "unauthorized", request
        assert box.ask("watcher", *request).code == "forbidden", request
        posing = box.ask("b", *request[:2], headers={"X-Numd-Client": "a"})
        assert posing.code == "forbidden", request
        answer = box.ask("b", *request)
        assert answer.status == status, (request, answer.body)
        assert b"31337" not in answer.body and WEIGHTS[0, 0].tobytes() not in answer.body
        if status == 200 and (request[0] == "GET" or request[1] == "/v1/sync"):
            assert b"hidden" not in answer.body and job.encode() not in answer.body
    assert box.ask("ops", "GET", "/v1/buffers/hidden").status == 404
    assert box.ask("ops", "DELETE", "/v1/clients/b").status == 204

    assert everything(box, "a") == before
    assert files_under(tmp_path / "state") == saved


def redeem(path, ticket):
    """Whether the map socket hands over a descriptor."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path.replace("@", "\0", 1))
        connection.sendall(f"{ticket}\n".encode())
        line, descriptors, *_ = socket.recv_fds(connection, 600, 1)
    for descriptor in descriptors:
        socket.close(descriptor)
    assert (line == b"ok\n") == bool(descriptors)
    return bool(descriptors)


def test_a_ticket_opens_only_its_own_clients_memory(start_box):
    box = start_box()
    furnish(box, "a")
    furnish(box, "b")
    a, b = (box.ask(who, "GET", "/v1/buffers/hidden?view=map").json for who in "ab")
    assert a["slab"] != b["slab"]
    assert not redeem(b["socket"], b["ticket"].replace(b["slab"], a["slab"]))
    assert redeem(b["socket"], b["ticket"]) and redeem(a["socket"], a["ticket"])
    assert not redeem(a["socket"], a["ticket"])


def test_an_admin_lists_and_deletes(start_box, tmp_path):
    box = start_box("--state-dir", tmp_path / "state", "--max-clients", "2")
    furnish(box, "b")
    job = furnish(box, "a")
    assert box.ask("a", "POST", "/v1/snapshots").status == 200
    before, listed = everything(box, "b"), box.holdings()
    used = box.client("a").info()["memory_used"]
    expected = {"memory_used": used, "buffers": 1, "optimizers": 1, "pruners": 1, "jobs": 1}
    assert list(listed) == ["a", "b"] and listed["a"].items() >= expected.items()

    assert box.ask("ops", "DELETE", "/v1/clients/a").status == 204
    assert box.ask("ops", "DELETE", "/v1/clients/a").code == "not_found"
    assert box.ask("ops", "DELETE", "/v1/clients/a.b").code == "bad_argument"
    client = box.client("a")
    assert client.buffers() == client.optimizers() == client.pruners() == []
    assert client.info()["memory_used"] == 0
    assert box.ask("a", "GET", f"/v1/jobs/{job}").code == "not_found"
    assert everything(box, "b") == before

    box.daemon.kill()
    box.daemon.start()
    assert box.holdings() == {}


def test_an_admin_deletes_a_snapshot_that_cannot_be_restored(start_box, tmp_path):
    box = start_box("--state-dir", tmp_path / "state")
    box.client("ops").put("x", WEIGHTS)
    box.daemon.stop()
    (file,) = (tmp_path / "state").glob("ops*")
    file.write_bytes(file.read_bytes()[:-1])
    box.daemon.start()
    assert box.ask("ops", "GET", "/v1/buffers").code == "unavailable"
    assert box.ask("ops", "DELETE", "/v1/clients/ops").status == 204
    assert box.client("ops").buffers() == [] and not file.exists()


def test_deleting_a_client_in_mid_flight(start_box):
    box = start_box()
    client, x = box.client("a"), np.arange(4 * MIB, dtype=np.int32)
    client.put("x", x, mappable=True)
    client.put("w", WEIGHTS)
    client.define_optimizer("shared", "sgd", ["w"], workers=2)
    mapping = box.ask("a", "GET", "/v1/buffers/x?view=map").json
    step = {"worker": 0, "step": 1, "grads": {"w": WEIGHTS.tolist()}}
    job = box.ask("a", "POST", "/v1/optimizers/shared/step", step, ASYNC).json["job"]
    upload = box.begin("a", "PUT", "/v1/buffers/late", length=3)
    with HTTPResponse(box.begin("a", "GET", "/v1/buffers/x", headers=RAW)) as download:
        download.begin()
        assert box.ask("ops", "DELETE", "/v1/clients/a").status == 204
        assert not redeem(mapping["socket"], mapping["ticket"])
        assert download.read() == x.tobytes()
    assert box.ask("a", "GET", f"/v1/jobs/{job}").code == "not_found"
    upload.sendall(b"[7]")
    assert read_answer(upload).status == 201
    assert [each.name for each in client.buffers()] == ["late"]
    assert client.info()["memory_used"] == 8


def test_deleting_a_client_that_keeps_working(start_box):
    box = start_box()

    def work(name):
        client = box.client("a")
        for _ in range(30):
            try:
                client.put(name, WEIGHTS)
                box.ask("a", "POST", f"/v1/ops/cholesky?a=@{name}", headers=ASYNC)
                client.define_optimizer(name, "sgd", [name], lr=1).step({name: WEIGHTS})
                assert not client.get(name).any()
            except (numd.NotFound, numd.StepMismatch, numd.Changed):
                pass

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, name) for name in "xyz"]
        while not all(worker.done() for worker in workers):
            assert box.ask("ops", "DELETE", "/v1/clients/a").status in (204, 404)
    for worker in workers:
        worker.result()
    box.ask("ops", "DELETE", "/v1/clients/a")
    assert box.client("a").info()["memory_used"] == 0


def test_a_client_at_its_quota_can_read_delete_and_snapshot(start_box, tmp_path):
    clients = CLIENTS | {"a": CLIENTS["a"] | {"memory": "2MiB", "priority": "low"}}
    box = start_box("--state-dir", tmp_path / "state", clients=clients)
    full, other, x = box.client("a"), box.client("b"), np.arange(MIB // 4, dtype=np.float32)
    full.put("x", x)
    full.put("y", x)
    for more in (
        lambda: full.put("z", x[:1]),
        lambda: full.zeros("z", [1], mappable=True),
        lambda: full.cholesky([[4.0]]),
        lambda: full.define_optimizer("o", "adam", ["x"]),
        lambda: full.define_pruner("p", 4, 2, paged=False),
    ):
        with pytest.raises(numd.QuotaExceeded):
            more()
    other.put("x", np.tile(x, 4))
    assert other.cholesky([[4.0]]).tolist() == [[2]]

    assert np.array_equal(full.get("x"), x) and len(full.get_many("")) == 2
    assert box.ask("a", "GET", "/v1/buffers/x").json["data"] == x.tolist()
    assert box.ask("a", "POST", "/v1/snapshots").status == 200
    full.delete("y")
    assert full.cholesky([[4.0]]).tolist() == [[2]]
    eventually(lambda: box.holdings()["a"]["memory_used"] == MIB)
