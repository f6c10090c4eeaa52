"""Staging areas as a client in any language sees them."""

import json
import mmap
import os
import random
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
from daemons import BACKEND
from numd import _safetensors
from numd._areas import CudaArea, aligned
from numd._mapping import redeem
from numd._tensors import to_host
from tenants import answer_of, eventually

MIB = 1 << 20
RAW = "application/octet-stream"
FILE = _safetensors.MEDIA_TYPE


def request(client, method, path, body=None, headers=None):
    with closing(HTTPConnection(client.url.removeprefix("http://"))) as connection:
        connection.request(method, path, body, {"X-Numd-Client": client.name, **(headers or {})})
        return answer_of(connection.getresponse())


class Mapped:
    """An area as a tensor of bytes. The CPU back end's device memory is a memfd too."""

    def __init__(self, client, memory, nbytes, cleanup):
        self.client = client
        offer = request(client, "POST", f"/v1/staging?bytes={nbytes}&memory={memory}").json
        self.id = offer["id"]
        if offer["kind"] == "cuda_vmm":
            torch.cuda.init()
            area = CudaArea(offer, lambda _: None, torch.device("cuda", 0))
            self.bytes, self.close = area._bytes, area.close
        else:
            descriptor, lease = redeem(offer["socket"], offer["ticket"])
            self.bytes = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
            self.close = lease.close
            os.close(descriptor)
        cleanup.callback(self.close)

    def write(self, at, data):
        self.bytes[at : at + len(data)] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        self.bytes[0].item()  # which waits for a GPU

    def read(self, at, nbytes):
        return self.bytes[at : at + nbytes].cpu().numpy().tobytes()

    def ask(self, method, path, body=None, staged=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {} if staged is None else {"X-Numd-Staged-Bytes": str(staged)}
        return request(self.client, method, path, body, {"X-Numd-Staging": self.id, **headers})

    def post(self, path, arrays, metadata=None, **headers):
        tensors = {name: to_host(array) for name, array in arrays.items()}
        header, ordered = _safetensors.lay_out(tensors, metadata)
        end = 0
        for tensor in filter(lambda tensor: tensor.nbytes, ordered):
            self.write(aligned(end), tensor.data.data)
            end = aligned(end) + tensor.nbytes
        return self.ask("POST", path, bytes(header), end, Content_Type=FILE, **headers)

    def tensors(self, answer):
        """Those of a safetensors reply, staged or not."""
        assert answer.status == 200, answer.body
        file = answer.body
        if "X-Numd-Staged-At" in answer.headers:
            at = int(answer.headers["X-Numd-Staged-At"])
            spans = [e["data_offsets"] for e in json.loads(file[8:]).values() if "dtype" in e]
            for begin, end in sorted(spans):
                file += self.read(at, end - begin)
                at = aligned(at + end - begin)
        return _safetensors.loads(file)[0]


@pytest.fixture
def map_area():
    with ExitStack() as cleanup:
        yield lambda client, memory, nbytes=2 * MIB: Mapped(client, memory, nbytes, cleanup)


@pytest.fixture(params=["host", "device"])
def area(request, client, map_area):
    return map_area(client, request.param)


def draw(rng, *shape, dtype="f4"):
    return (50 * rng.standard_normal(shape)).astype(dtype)


def spd(rng, batch, n):
    root = rng.standard_normal((batch, n, n), np.float32)
    return root @ root.swapaxes(1, 2) + n * np.eye(n, dtype="f4")


def test_any_tensors_make_the_round_trip(area):
    assert not area.bytes.any()
    rng = np.random.default_rng(3)
    for turn in range(15):
        sizes = rng.choice([0, 1, 63, 64, 65, 5000, 40_000], rng.integers(1, 6))
        dtypes = rng.choice(["f8", "f4", "f2", "i4", "i1"], len(sizes))
        arrays = {f"t{i}": draw(rng, n, dtype=dtypes[i]) for i, n in enumerate(sizes)}
        assert area.post(f"/v1/buffers?prefix={turn}/", arrays).status == 200
        area.write(0, b"\xff" * 2 * MIB)
        answer = area.ask("GET", f"/v1/buffers?prefix={turn}/", Accept=FILE)
        assert len(answer.body) < 1000
        got = area.tensors(answer)
        assert {k: v.tobytes() for k, v in got.items()} == {
            k: v.tobytes() for k, v in arrays.items()
        }


def test_raw_bytes_and_ranges(area, client):
    area.write(0, bytes(range(200)))
    assert (
        area.ask("PUT", "/v1/buffers/x?dtype=u8&shape=200", None, 200, Content_Type=RAW).status
        == 201
    )
    assert area.ask("PATCH", "/v1/buffers/x?offset=150", None, 3, Content_Type=RAW).status == 200
    answer = area.ask("GET", "/v1/buffers/x", Accept=RAW, Range="bytes=148-154")
    assert (answer.status, answer.body, answer.headers["X-Numd-Staged-At"]) == (206, b"", "0")
    assert list(area.read(0, 7)) == [148, 149, 0, 1, 2, 153, 154]
    assert area.ask("GET", "/v1/buffers/x").json["data"] == client.get("x").tolist()


@pytest.mark.parametrize("batch", [1, 20, 63, 64, 100])
@pytest.mark.parametrize("order", ["factor logdet", "logdet factor", "wide factor inverse"])
def test_results_are_whole_wherever_the_kernels_leave_them(area, client, batch, order):
    a, b = spd(np.random.default_rng(batch), batch, 64), np.ones((batch, 64))
    calls = [
        {"op": "cholesky", "a": "a", "as": "factor"},
        {"op": "cholesky_logdet", "factor": "factor", "as": "logdet"},
        {"op": "cholesky_solve", "factor": "factor", "b": "b", "as": "wide"},
        {"op": "cholesky_inverse", "factor": "factor", "as": "inverse"},
    ]
    program = {"numd": json.dumps({"calls": calls, "return": order.split()})}
    got = area.tensors(area.post("/v1/programs", {"a": a, "b": b}, program))
    sent = request(client, "POST", "/v1/programs", _safetensors.dumps({"a": a, "b": b}, program))
    assert all(np.array_equal(got[k], v) for k, v in _safetensors.loads(sent.body)[0].items())
    assert np.allclose(got["factor"], np.linalg.cholesky(a.astype("f8")), atol=1e-4)


def test_an_op_works_in_a_device_area_and_a_job_does_not(client, map_area):
    area, a = map_area(client, "device"), spd(np.random.default_rng(1), 20, 64)
    answer = area.post("/v1/ops/cholesky", {"a": a})
    assert int(answer.headers["X-Numd-Staged-At"]) == a.nbytes
    assert area.read(0, a.nbytes) == a.tobytes()
    factor = area.tensors(answer)["factor"]

    job = area.post("/v1/ops/cholesky", {"a": a}, Prefer="respond-async").json["job"]
    area.write(0, bytes(2 * MIB))
    assert np.array_equal(
        area.tensors(area.ask("GET", f"/v1/jobs/{job}?wait=60"))["factor"], factor
    )


def test_an_output_that_starts_as_an_input_leaves_that_as_it_was(area):
    x = np.ones(50_000, "f4")
    path = "/v1/ops/sparse_zero?topk_block=50000&k=2"
    expected = np.where(np.isin(np.arange(x.size), [5, 9]), 0, x)
    got = area.tensors(area.post(path, {"x": x, "indices": np.array([5, 9], "i4")}))
    assert np.array_equal(got["x"], expected)


HEADER = bytes(_safetensors.lay_out({"x": to_host(np.ones(100, "f4"))})[0])


@pytest.mark.parametrize(
    ("method", "query", "body", "staged", "kind", "words"),
    [
        ("PUT", "", HEADER, 399, FILE, "a tensor of 400 bytes starts at 0"),
        ("PUT", "", HEADER, 513, FILE, "the tensors end at 400"),
        ("PUT", "", HEADER, 2 * MIB + 1, FILE, "from 0 to the area's"),
        ("PUT", "", HEADER, -1, FILE, "from 0 to the area's"),
        ("PUT", "", HEADER, "many", FILE, "from 0 to the area's"),
        ("PUT", "", HEADER + bytes(400), 400, FILE, "the body has some"),
        ("PUT", "", HEADER[:-3], 400, FILE, "truncated"),
        ("PUT", "", HEADER.replace(b"F32", b"U32"), 400, FILE, "cannot be staged"),
        ("PUT", "", None, 400, FILE, "must be a safetensors header"),
        ("PUT", "", b"[1]", 400, "application/json", "must be a safetensors header"),
        ("PUT", "", None, 400, RAW, "raw with a shape"),
        ("PATCH", "?offset=0", b"1234", 4, RAW, "the body has some"),
        (
            "PATCH",
            "?offset=0&triangle=lower&dtype=f32&shape=2,2",
            None,
            12,
            RAW,
            "cannot be staged",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_body_is_refused(area, client, method, query, body, staged, kind, words):
    client.zeros("x", [2, 2], "f32")
    answer = area.ask(method, f"/v1/buffers/x{query}", body, staged, Content_Type=kind)
    assert answer.status == 400 and words in answer.json["error"]["message"]
    assert area.ask("PUT", "/v1/buffers/x", HEADER, 400, Content_Type=FILE).status == 200


def test_staged_data_needs_an_area(client):
    headers = {"X-Numd-Staged-Bytes": "400", "Content-Type": FILE}
    assert b"needs X-Numd-Staging" in request(client, "PUT", "/v1/buffers/x", HEADER, headers).body


def test_an_area_serves_its_own_client_one_request_at_a_time(area, client, daemon):
    def is_refused(who):
        answer = request(who, "GET", "/v1/info", None, {"X-Numd-Staging": area.id})
        return answer.status == 409 and answer.json["error"]["staging"] == 1

    client.put("x", [1.0])  # A newcomer may evict a client that holds nothing but areas.
    with daemon.client() as other:
        assert is_refused(other) and not is_refused(client)
    with closing(HTTPConnection(client.url.removeprefix("http://"))) as slow:
        headers = {"X-Numd-Client": client.name, "X-Numd-Staging": area.id, "Content-Length": "9"}
        slow.request("PUT", "/v1/buffers/x", None, headers | {"Expect": "100-continue"})
        assert slow.sock.recv(100).startswith(b"HTTP/1.1 100")
        assert is_refused(client)
    eventually(lambda: not is_refused(client))
    area.close()
    eventually(lambda: is_refused(client), seconds=5)


def test_areas_are_charged_and_bounded_and_make_way(start_daemon, map_area):
    daemon = start_daemon("--memory", "64MiB")
    with daemon.client() as client, daemon.client() as other:
        area = map_area(client, "device", 5 * MIB)
        assert client.info()["memory_used"] == 6 * MIB
        assert (
            request(client, "POST", f"/v1/staging?bytes={3 * MIB}&memory=device").code
            == "quota_exceeded"
        )
        area.write(0, b"mine")
        other.zeros("all", 64 * MIB, "u8")
        assert client.info()["memory_used"] == 0 and area.ask("GET", "/v1/info").status == 409
        assert area.read(0, 4) == b"mine"
        assert request(client, "POST", "/v1/staging?bytes=1&memory=device").code == "out_of_memory"


@pytest.mark.large
def test_an_idle_area_goes(client, map_area):
    map_area(client, "device")
    assert client.info()["memory_used"] > 0
    eventually(lambda: client.info()["memory_used"] == 0)


@contextmanager
def scribbling(area):
    """Keeps overwriting parts of the area with random bits."""
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, MIB, np.uint8))
    noise, places, done = noise.to(area.bytes.device), random.Random(0), threading.Event()

    def scribble():
        while not done.wait(1e-4):
            at, size = places.randrange(MIB), places.choice([4, 4096, MIB])
            area.bytes[at : at + size] = noise[:size]

    thread = threading.Thread(target=scribble)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_caller_that_writes_to_its_area_in_mid_call_harms_only_its_results(client, map_area):
    area, rng = map_area(client, "device"), np.random.default_rng(2)
    x, indices = draw(rng, 80_000), np.arange(40_000, dtype="i4")
    triples = {"rows": indices % 200, "columns": indices // 200, "values": x[:40_000]}
    calls = {
        "cholesky?check=false": {"a": spd(rng, 2, 200)},
        "spd_solve?jitter=0.1": {"a": spd(rng, 2, 200), "b": draw(rng, 2, 200, 100)},
        "quantize?format=nf4": {"x": x},
        "block_topk?topk_block=2000&k=100": {"x": x},
        "sparse_gather?topk_block=2&k=1": {"x": x, "indices": indices % 2},
        "sparse_scatter?topk_block=2&k=1": {"x": x, "indices": indices % 2, "values": x[:40_000]},
        "int8_quantize?threshold=100": {"x": x.reshape(200, 400)},
        "spmm?out_rows=200": triples | {"b": draw(rng, 200, 200)},
        "estimate_quantiles": {"x": x},
    }
    for path, arrays in calls.items():
        assert (answer := area.post(f"/v1/ops/{path}", arrays)).status == 200, answer.body
    with scribbling(area):
        for path, arrays in [*calls.items()] * (8 if BACKEND == "cuda" else 3):
            assert area.post(f"/v1/ops/{path}", arrays).status in (200, 400, 422)
    assert client.cholesky(np.full((1, 1), 4.0)) == 2
