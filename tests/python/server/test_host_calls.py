"""Small calls that name no buffer, which the host computes at once."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from long_work import ASYNC, ask, begin_endless_product
from tenants import start_box_fixture  # noqa: F401

FACTOR = "/v1/ops/cholesky"
LIMIT = 16 << 10
ON = ("--max-host-call", str(LIMIT))
A = [[4, 2], [2, 10]]
L = [[2, 0], [1, 3]]


@pytest.fixture
def box(start_box):
    return start_box(*ON)


def on_host(answer):
    return answer.headers.get("X-Numd-Computed-On") == "host"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def positive_definite(n, seed=0):
    x = np.random.default_rng(seed).standard_normal((n, n))
    return x @ x.T / n + np.eye(n)


def metric(box, name):
    text = box.ask("a", "GET", "/metrics").body.decode()
    return float(re.search(rf'^numd_{name}{{client="a"}} (\S+)', text, re.MULTILINE)[1])


def result_of(box, job):
    assert job.status == 202
    return box.ask("a", "GET", f"/v1/jobs/{job.json['job']}?wait=60")


@pytest.mark.parametrize("as_job", [False, True])
def test_the_bytes_of_inputs_and_outputs_decide(box, as_job):
    """From n = 32 the input starts on the host and is moved, and from 46 it never is there."""
    for n in (1, 8, 31, 32, 45, 46, 70):
        a = positive_definite(n)
        answer = box.ask("a", "POST", FACTOR, npy(a), ASYNC if as_job else None)
        answer = result_of(box, answer) if as_job else answer
        assert on_host(answer) == (2 * a.nbytes + 4 <= LIMIT), n
        factor = np.load(io.BytesIO(answer.body))
        assert np.abs(factor - np.linalg.cholesky(a)).max() < 1e-13


def test_the_limit_itself_is_allowed(box):
    for count, expected in [(LIMIT // 4, True), (LIMIT // 4 + 1, False)]:
        assert on_host(box.ask("a", "POST", f"/v1/ops/fill?out_shape={count}")) == expected


def test_work_that_the_bytes_hide_counts_too(box):
    def product(count):
        zeros, b = [0] * count, {"dtype": "f32", "data": [[1] * 256]}
        call = {"rows": zeros, "columns": zeros, "values": [1] * count, "b": b, "out_rows": 1}
        answer = box.ask("a", "POST", "/v1/ops/spmm", call)
        assert answer.json["y"]["data"] == [[count] * 256]
        return on_host(answer)

    assert (product(4), product(256)) == (True, False)
    empty = box.ask(
        "a", "POST", "/v1/ops/fill?out_shape=100000,0", headers={"Accept": "application/x-npy"}
    )
    assert (empty.status, on_host(empty)) == (200, False)


def test_a_call_that_names_a_buffer_goes_to_the_device(box):
    stored = box.ask("a", "POST", f"{FACTOR}?store.factor=l", {"a": A})
    solved = box.ask("a", "POST", "/v1/ops/cholesky_solve?factor=@l", {"b": [6, 12]})
    assert (on_host(stored), on_host(solved)) == (False, False)
    assert solved.json["x"]["data"] == [1, 1]


def test_a_program_is_weighed_whole(box):
    def run(count):
        calls = [{"op": "mul", "a": "x", "b": "x", "as": f"y{i}"} for i in range(count)]
        program = json.dumps({"calls": calls, "return": ["y0", f"y{count - 1}", "x"]})
        x = np.arange(256, dtype="f4")
        answer = box.ask(
            "a", "POST", "/v1/programs", safetensors.numpy.save({"x": x}, {"numd": program})
        )
        found = safetensors.numpy.load(answer.body)
        np.testing.assert_equal(found, {"y0": x * x, f"y{count - 1}": x * x, "x": x})
        return on_host(answer)

    assert (run(4), run(5)) == (True, False)


def test_the_inference_protocol_has_them_too(box):
    tensor = {"name": "a", "datatype": "FP64", "shape": [2, 2], "data": [4, 2, 2, 10]}
    answer = box.ask("a", "POST", "/v2/models/cholesky/infer", {"inputs": [tensor]})
    assert on_host(answer) and answer.json["outputs"][0]["data"] == [2, 0, 1, 3]


def test_they_are_refused_in_the_same_words(box, start_box):
    off = start_box("--max-host-call", "0")
    for body in ([[1, 2], [2, 1]], [[4, 9], [2, 10]], [1, 2], [["NaN"]]):
        host, device = (each.ask("a", "POST", FACTOR, body) for each in (box, off))
        assert 400 <= host.status < 500 and (host.status, host.body) == (device.status, device.body)
    host, device = (each.ask("a", "POST", FACTOR, A, {"If-Match": "*"}) for each in (box, off))
    assert 400 <= host.status < 500 and (host.status, host.body) == (device.status, device.body)
    assert not on_host(off.ask("a", "POST", "/v1/ops/fill?out_shape=0"))


def test_they_pass_the_queue_but_their_jobs_wait_in_it_and_can_be_cancelled(start_daemon):
    with start_daemon(*ON).client() as client:
        endless, body = begin_endless_product(client), json.dumps({"a": A})
        cancelled, kept = (ask(client, "POST", FACTOR, ASYNC, body)[1]["job"] for _ in range(2))
        assert ask(client, "POST", FACTOR, body=body)[1]["factor"]["data"] == L
        assert ask(client, "GET", f"/v1/jobs/{kept}")[0] == 202
        for job in (cancelled, endless):
            assert ask(client, "DELETE", f"/v1/jobs/{job}?cancel=true")[0] == 204
        assert ask(client, "GET", f"/v1/jobs/{kept}?wait=60")[1]["factor"]["data"] == L


def test_they_are_charged_and_counted(start_box):
    box = start_box(*ON, "--memory", "8KiB")
    refused = box.ask("a", "POST", "/v1/ops/fill?out_shape=3000")
    assert on_host(refused) and refused.code == "quota_exceeded"
    assert (metric(box, "memory_used_bytes"), metric(box, "host_memory_used_bytes")) == (0, 0)

    job = box.ask("a", "POST", "/v1/ops/fill?out_shape=1024", headers=ASYNC)
    assert on_host(result_of(box, job))
    assert metric(box, "memory_used_bytes") == 4096
    assert metric(box, "host_memory_used_bytes") == 4096 + (8 << 10)  # with the job's record
    assert metric(box, "host_calls_total") == metric(box, "device_seconds_count") == 2


def test_load_changes_no_bits(box):
    bodies = [npy(positive_definite(3 + 5 * seed, seed).astype("f4")) for seed in range(12)]

    def call(body):
        answer = box.ask("a", "POST", FACTOR, body)
        assert answer.status == 200
        return on_host(answer), answer.body

    alone = [call(body) for body in bodies]
    assert {host for host, _ in alone} == {True, False}
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(call, bodies * 15)) == alone * 15


def test_the_flag_has_a_default_and_a_limit(start_daemon, monkeypatch, capfd):
    monkeypatch.delenv("NUMD_MAX_HOST_CALL", raising=False)
    with start_daemon().client() as client:
        assert client.info()["limits"]["max_host_call"] == 64 << 10
    with pytest.raises(pytest.fail.Exception, match="exit status 2"):
        start_daemon("--max-host-call", "2MiB")
    assert "--max-host-call: 2MiB is more than 1" in capfd.readouterr().err
