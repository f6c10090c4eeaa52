"""One triangle of each matrix on the wire, and the promise that lets clients slice a batch."""

import json
import struct
from http.client import HTTPConnection
from itertools import pairwise

import numpy as np
import pytest

RAW, SAFETENSORS = "application/octet-stream", "application/x-safetensors"


@pytest.fixture
def send(client):
    def exchange(method, target, body=None, **headers):
        connection = HTTPConnection(client.url.removeprefix("http://"))
        headers = {key.replace("_", "-"): value for key, value in headers.items()}
        connection.request(method, target, body, {"X-Numd-Client": client.name, **headers})
        with connection.getresponse() as reply:
            answer = reply.status, reply.read()
        connection.close()
        return answer

    return exchange


def positive_definite(batch, n, dtype=np.float32):
    x = np.random.default_rng(n).standard_normal((batch, n, n + 3))
    return (x @ x.swapaxes(1, 2) / n + np.eye(n)).astype(dtype)


def packed(a, triangle):
    rows, columns = (np.triu_indices if triangle == "upper" else np.tril_indices)(a.shape[-1])
    return a[:, rows, columns].tobytes()


def file_of(data, **entry):
    header = json.dumps({"a": {"dtype": "F32", "data_offsets": [0, len(data)], **entry}}).encode()
    return struct.pack("<Q", len(header)) + header + data


def read_entry(file, name):
    start = 8 + struct.unpack_from("<Q", file)[0]
    entry = json.loads(file[8:start])[name]
    return entry.get("triangle"), file[start:][slice(*entry["data_offsets"])]


@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_a_call_takes_and_gives_one_triangle(client, send, triangle):
    a, upper = positive_definite(3, 101), triangle == "upper"
    body = file_of(packed(a, triangle), shape=a.shape, triangle=triangle)
    target = f"/v1/ops/cholesky?upper={json.dumps(upper)}"
    factor = client.cholesky(a, upper=upper)
    reply = send("POST", target, body, Prefer="triangles")[1]
    assert read_entry(reply, "factor") == (triangle, packed(factor, triangle))
    assert read_entry(send("POST", target, body)[1], "factor") == (None, factor.tobytes())


def test_a_factor_comes_whole_if_a_matrix_has_failed(send):
    a = positive_definite(3, 101)
    a[1, 5, 5] = -1
    body = file_of(a.tobytes(), shape=a.shape)
    reply = send("POST", "/v1/ops/cholesky?check=false", body, Prefer="triangles")[1]
    triangle, data = read_entry(reply, "factor")
    assert triangle is None
    assert np.isnan(np.frombuffer(data, a.dtype).reshape(a.shape)[1]).all()


@pytest.mark.parametrize("n", [9, 40, 150])
def test_a_program_gives_half_of_an_inverse(client, send, n):
    client.put("a", positive_definite(40_000 // n**2, n))
    calls = [
        {"op": "cholesky", "a": {"buffer": "a"}, "as": "l"},
        {"op": "cholesky_inverse", "factor": "l", "as": "i"},
    ]
    program = json.dumps({"calls": calls, "return": ["i"], "store": {"i": "i"}})
    reply = send("POST", "/v1/programs", program, Prefer="triangles", Accept=SAFETENSORS)[1]
    inverse = client.get("i")
    assert np.array_equal(inverse, inverse.swapaxes(1, 2))
    assert read_entry(reply, "i") == ("symmetric", packed(inverse, "lower"))


@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_any_ranges_of_a_triangle_go_up_and_come_down(client, send, triangle):
    a = positive_definite(2, 300)
    data = packed(a, triangle)
    client.put("a", np.ones_like(a))
    cuts = [0, *sorted(np.random.default_rng(0).choice(len(data), 6, replace=False)), len(data)]
    target = f"/v1/buffers/a?triangle={triangle}"
    for begin, end in reversed(list(pairwise(cuts))):
        query = f"&dtype=f32&shape=2,300,300&offset={begin}"
        assert send("PATCH", target + query, data[begin:end], Content_Type=RAW)[0] == 200
        reply = send("GET", target, Accept=RAW, Range=f"bytes={begin}-{end - 1}")
        assert reply == (206, data[begin:end])
    assert np.array_equal(client.get("a"), np.triu(a) if triangle == "upper" else np.tril(a))


@pytest.mark.parametrize(
    ("method", "target", "body", "words"),
    [
        ("PATCH", "a?offset=0&triangle=lower", bytes(4), "needs a shape"),
        ("PATCH", "a?offset=0&shape=2,2", bytes(4), "only beside triangle"),
        ("PATCH", "a?offset=0&triangle=lower&shape=3,3", bytes(4), "but the buffer is f64"),
        ("PATCH", "a?offset=21&triangle=lower&shape=2,2", bytes(4), "past the end"),
        ("PATCH", "a?offset=0&triangle=symmetric&shape=2,2", bytes(4), "only replies"),
        ("PATCH", "v?offset=0&triangle=lower&shape=4", bytes(4), "only square matrices"),
        ("GET", "v?triangle=lower", None, "only square matrices"),
        ("PUT", "b", file_of(bytes(12), shape=[2, 2], triangle="left"), "lower"),
        ("PUT", "b", file_of(bytes(16), shape=[2, 2], triangle="lower"), "data_offsets"),
        ("PUT", "b", file_of(bytes(12), shape=[2, 3], triangle="lower"), "only square matrices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_triangle_that_does_not_fit_is_refused(client, send, method, target, body, words):
    client.put("a", np.ones((2, 2)))
    client.put("v", np.ones(4))
    status, reply = send(method, f"/v1/buffers/{target}", body, Accept=f"{RAW}, application/json")
    assert status == 400
    assert words in json.loads(reply)["error"]["message"]
    assert np.array_equal(client.get("a"), np.ones((2, 2)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("batch", "n"), [(2500, 7), (301, 45), (41, 127), (5, 333)])
def test_a_slice_has_the_bits_of_its_batch(client, send, dtype, batch, n):
    """The inputs are resident, so that even a small slice is computed on the device."""
    a = positive_definite(batch, n, dtype)
    b = np.random.default_rng(1).standard_normal((batch, n, 5)).astype(dtype)
    part = slice(1, batch // 4 + 1)
    for name, value in {"a": a, "factor": client.cholesky(a), "b": b}.items():
        client.put(f"whole.{name}", value)
        client.put(f"part.{name}", value[part])

    def run(op, prefix):
        query = "&".join(f"{port['name']}=@{prefix}.{port['name']}" for port in op["inputs"])
        status, reply = send("POST", f"/v1/ops/{op['name']}?{query}", Accept=RAW)
        assert status == 200, reply
        return np.frombuffer(reply, dtype)

    table = json.loads(send("GET", "/v1/ops")[1])["ops"]
    sliced = [op for op in table if n <= op.get("max_sliced_order", 0)]
    assert sliced
    for op in sliced:
        whole = run(op, "whole").reshape(batch, -1)
        assert np.array_equal(whole[part].ravel(), run(op, "part")), op["name"]
