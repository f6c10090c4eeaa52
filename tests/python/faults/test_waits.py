"""How often the host waits for the device, and what may follow a call that is still in flight."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from cases import AS_JOB, CASES, OPS, SPD, X
from faulty import Line, Request
from snapshot_files import wait_until

# With the arguments of their cases, these have to look at their data before they can go on.
LOOK_AT_DATA = {"cholesky", "int8_quantize", "spmm", "percentile_clipping"}
FACTOR = "POST /v1/ops/cholesky"
NOT_SPD = [[-1.0]]


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    monkeypatch.setenv("NUMD_MAX_HOST_CALL", "0")


def counts(rig):
    return rig.watcher.expect("GET /test/waits").json()


def waits_of(rig, request):
    before = counts(rig)["waits"]
    rig.victim.expect(request)
    return counts(rig)["waits"] - before


def test_a_plain_call_waits_once(start_rig):
    rig = start_rig()
    found = {}
    for name in [*OPS.keys() - LOOK_AT_DATA, "factor_stored", "solve_stored", "quantize_fp4"]:
        rig.begin(CASES[name])
        found[name] = waits_of(rig, CASES[name].request)
        rig.end()
    large = [[float(row == column) for column in range(100)] for row in range(100)]
    found["small inline"] = waits_of(rig, Request(FACTOR, {"a": SPD}))
    found["large inline"] = waits_of(rig, Request(FACTOR, {"a": large}))
    assert found == dict.fromkeys(found, 1)


def test_a_host_call_leaves_the_device_alone(start_rig):
    rig = start_rig("state", "--max-host-call", "64KiB")
    before = counts(rig)
    for op, (_, call) in OPS.items():
        rig.victim.expect(f"POST /v1/ops/{op}", call)
    assert counts(rig) == before


@pytest.mark.parametrize("algorithm", ["sgd", "adamw", "lamb", "microadam", "mfac", "sparse_mfac"])
def test_a_step_waits_once(start_rig, algorithm):
    rig = start_rig()
    for name in ("w", "w.grad"):
        rig.prepare(Request(f"PUT /v1/buffers/{name}", X))
    rig.prepare(Request("PUT /v1/optimizers/o", {"algorithm": algorithm, "params": ["w"], "lr": 1}))
    assert [waits_of(rig, Request("POST /v1/optimizers/o/step")) for _ in range(3)] == [1, 1, 1]


def test_a_program_of_twenty_ops_waits_once(start_rig):
    calls, x = [], "b"
    for i in range(4):
        calls += [
            {"op": "cholesky", "a": "a", "as": f"l{i}"},
            {"op": "cholesky_solve", "factor": f"l{i}", "b": x, "as": f"x{i}"},
            {"op": "mul", "a": f"x{i}", "b": f"x{i}", "as": f"y{i}"},
            {"op": "quantize", "x": f"y{i}", "as": f"q{i}"},
            {"op": "dequantize", "q": f"q{i}", "absmax": f"q{i}.absmax", "as": (x := f"z{i}")},
        ]
    program = {"inputs": {"a": SPD, "b": X}, "calls": calls, "return": [x], "store": {"l3": "L"}}
    assert len(calls) == 20
    assert waits_of(start_rig(), Request("POST /v1/programs", program)) == 1


@pytest.fixture
def holding(start_rig):
    """A Rig in which no flight ends until release(rig)."""
    rig = start_rig()
    rig.prepare(Request("PUT /v1/buffers/l", [[7.0]]))
    rig.watcher.expect("POST /test/hold")
    yield rig
    release(rig)


def release(rig):
    rig.watcher.expect("POST /test/hold?release=1")


def submit(rig, query, a=None, headers=None):
    request = Request(FACTOR + query, a and {"a": a}, AS_JOB | (headers or {}))
    return rig.victim.expect(request).json()["job"]


def outcome(rig, job):
    return rig.victim.send(Request(f"GET /v1/jobs/{job}?wait=60"))


def value(rig, name):
    return rig.victim.expect(f"GET /v1/buffers/{name}").json()["data"]


def test_calls_follow_each_other_and_commit_in_order(holding):
    jobs = [submit(holding, "?store.factor=l", a) for a in ([[4.0]], [[9.0]], NOT_SPD)]
    wait_until(lambda: counts(holding)["flights"] == 3)
    assert [holding.victim.send(Request(f"GET /v1/jobs/{job}")).status for job in jobs] == [202] * 3
    release(holding)
    assert [outcome(holding, job).status for job in jobs] == [200, 200, 422]
    assert value(holding, "l") == [[3]]


def test_callers_that_wait_follow_each_other_too(holding):
    lines = [Line(holding.daemon.url) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        try:
            asked = []
            for line in lines:  # Calls that arrived together would share one flight's event.
                asked.append(pool.submit(line.expect, FACTOR, {"a": [[4.0]]}))
                wait_until(lambda: counts(holding)["flights"] == len(asked))
        finally:
            release(holding)
    assert [reply.result().json()["factor"]["data"] for reply in asked] == [[[2]]] * 3
    for line in lines:
        line.close()


def queue_depth(rig):
    metrics = rig.watcher.expect("GET /metrics").body
    return int(re.search(rb'numd_queue_depth{client="default"} (\d+)', metrics)[1])


def pile_up(rig, requests):
    """Has the requests wait in line in that order, behind all the flights that a client may have,
    and then lets them go. Gives their replies, and the number of events that they waited for."""

    def send(request):
        with closing(Line(rig.daemon.url)) as line:
            return line.send(request)

    for _ in range(4):
        submit(rig, "", [[1.0]])
    wait_until(lambda: counts(rig)["flights"] == 4)
    with ThreadPoolExecutor(len(requests)) as pool:
        try:
            asked = []
            for request in requests:
                asked.append(pool.submit(send, request))
                wait_until(lambda: queue_depth(rig) == 4 + len(asked))
        finally:
            release(rig)
    return [reply.result() for reply in asked], counts(rig)["flights"] - 4


def test_small_calls_that_are_in_line_share_waits(holding):
    products = [Request("POST /v1/ops/mul?a=@l", {"b": [[i]]}) for i in range(20)]
    replies, events = pile_up(holding, products)
    assert [reply.json()["y"]["data"] for reply in replies] == [[[7 * i]] for i in range(20)]
    assert 2 <= events <= 4  # The last one or two may not have been read in time to follow.


def test_a_large_call_keeps_nobody_before_it_waiting(holding):
    large = Request("POST /v1/ops/fill?out_shape=1000000&store.x=x")
    replies, events = pile_up(holding, [Request(FACTOR + "?a=@l"), large, large])
    assert ([reply.status for reply in replies], events) == ([200] * 3, 3)


@pytest.mark.parametrize("seed", range(4))
def test_calls_that_share_a_wait_act_as_if_one_by_one(holding, seed):
    chance, held, requests, expected = random.Random(seed), {"l": 7}, [], []
    for _ in range(24):
        a, out = chance.choices("llpq", k=2)
        root, retries = chance.randrange(1, 9), "&jitter=1" * (chance.random() < 0.2)
        kind = chance.choice(["store", "read", "read", "refused", "misshapen"])
        if kind == "read":
            requests.append(Request(f"POST /v1/ops/mul?a=@{a}", {"b": [[1]]}))
            expected.append([[held[a]]] if a in held else 404)
            continue
        matrix = {"store": [[root**2]], "refused": [[-1000]], "misshapen": [1]}[kind]
        requests.append(Request(f"{FACTOR}?store.factor={out}{retries}", {"a": matrix}))
        expected.append({"store": 200, "refused": 422, "misshapen": 400}[kind])
        held |= {out: root} if kind == "store" else {}
    replies, _ = pile_up(holding, requests)
    assert [reply.json().get("y", {}).get("data", reply.status) for reply in replies] == expected
    assert {name: value(holding, name) for name in held} == {n: [[x]] for n, x in held.items()}


def test_what_needs_a_pending_name_sees_it_committed(holding):
    submit(holding, "?store.factor=l", [[16.0]])
    submit(holding, "?a=@l&store.factor=m")
    submit(holding, "?store.factor=n", [[1.0]])
    refused = submit(holding, "?store.factor=n", [[25.0]], {"If-None-Match": "*"})
    wait_until(lambda: counts(holding)["flights"] == 1)
    release(holding)
    assert (value(holding, "m"), value(holding, "n")) == ([[2]], [[1]])
    assert outcome(holding, refused).status == 412


def test_a_flight_can_be_cancelled_until_it_commits(holding):
    job = submit(holding, "?store.factor=l", [[4.0]])
    wait_until(lambda: counts(holding)["flights"] == 1)
    holding.victim.expect(f"DELETE /v1/jobs/{job}?cancel=true")
    release(holding)
    assert value(holding, "l") == [[7]]


def test_flights_do_not_crowd_a_call_out_of_its_quota(start_rig):
    rig = start_rig("state", "--memory", "3MiB")
    rig.prepare(Request("PUT /v1/buffers/l", [1]))
    rig.watcher.expect("POST /test/hold")
    program = {
        "calls": [
            {"op": "fill", "out_shape": [1 << 19]},
            {"op": "fill", "out_shape": [1], "as": "x"},
        ],
        "return": ["x"],
    }
    jobs = [rig.victim.expect("POST /v1/programs", program, AS_JOB).json()["job"] for _ in range(3)]
    wait_until(lambda: counts(rig)["flights"] == 1)
    release(rig)
    assert [outcome(rig, job).status for job in jobs] == [200] * 3


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_jobs_and_requests_acts_as_if_one_by_one(start_rig, seed):
    rig, chance = start_rig(), random.Random(seed)
    held, expected = {}, {}
    for _ in range(150):
        a, b, out = chance.choices("pqrstu", k=3)
        action = chance.choice(
            ["fill"] * 3 + ["mul"] * 3 + ["factor"] * 2 + ["put", "delete", "get"]
        )
        number = chance.choice([-1, 0, 1])
        if action == "put":
            rig.prepare(Request(f"PUT /v1/buffers/{out}?dtype=f32", [[number]]))
            held[out] = number
        elif action == "delete":
            status = 404 if held.pop(out, None) is None else 204
            assert rig.victim.send(Request(f"DELETE /v1/buffers/{out}")).status == status
        elif action == "get":
            assert out not in held or value(rig, out) == [[held[out]]]
        else:
            line, needs = {
                "fill": (f"fill?out_shape=1,1&value={number}&store.x={out}", ""),
                "mul": (f"mul?a=@{a}&b=@{b}&store.y={out}", a + b),
                "factor": (f"cholesky?a=@{a}&store.factor={out}", a),
            }[action]
            job = rig.victim.expect(f"POST /v1/ops/{line}", None, AS_JOB).json()["job"]
            if not all(name in held for name in needs):
                expected[job] = 404
            elif action == "factor" and held[a] <= 0:
                expected[job] = 422
            else:
                expected[job] = 200
                held[out] = {"fill": number, "factor": 1}.get(
                    action, held.get(a, 0) * held.get(b, 0)
                )
    assert {job: outcome(rig, job).status for job in expected} == expected
    assert {name: value(rig, name) for name in held} == {name: [[x]] for name, x in held.items()}
