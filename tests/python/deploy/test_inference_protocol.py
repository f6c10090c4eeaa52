"""/v2, through Triton's stock client and by hand."""

import json
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from tenants import TOKENS, start_box_fixture  # noqa: F401

triton = pytest.importorskip("tritonclient.http")
LENGTH = "Inference-Header-Content-Length"
A = {"name": "a", "datatype": "FP32", "shape": [2, 2]}
INLINE = A | {"data": [4, 2, 2, 3]}
BINARY = A | {"parameters": {"binary_data_size": 16}}
BYTES = np.float32([4, 2, 2, 3]).tobytes()


def spd(*shape, dtype=np.float32):
    x = np.random.default_rng(0).standard_normal((*shape, shape[-1]))
    return (x @ x.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])).astype(dtype)


def tensor(name, values, binary=True):
    datatype = pytest.importorskip("tritonclient.utils").np_to_triton_dtype(values.dtype)
    given = triton.InferInput(name, list(values.shape), datatype)
    given.set_data_from_numpy(values, binary_data=binary)
    return given


@pytest.fixture
def stock(daemon):
    with triton.InferenceServerClient(daemon.url.removeprefix("http://")) as opened:
        yield opened


@pytest.fixture
def post(client):
    """post(request, tail) gives the status and the JSON. A tail makes it a binary request."""

    def send(request, tail=None, model="cholesky", **headers):
        head = request if isinstance(request, bytes) else json.dumps(request).encode()
        usual = {"X-Numd-Client": client.name} | ({} if tail is None else {LENGTH: len(head)})
        with closing(HTTPConnection(client.url.removeprefix("http://"))) as connection:
            path = f"/v2/models/{model}/infer"
            connection.request("POST", path, head + (tail or b""), usual | headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    return send


def test_health_and_metadata(stock):
    assert stock.is_server_live()
    assert stock.is_server_ready()
    assert stock.is_model_ready("cholesky", "1")
    assert not stock.is_model_ready("cholesky", "2")
    assert not stock.is_model_ready("qr")
    assert stock.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    model = stock.get_model_metadata("spd_solve")
    assert [port["name"] for port in model["inputs"]] == ["a", "b"]
    assert [port["name"] for port in model["outputs"]] == ["x", "info", "jitter"]


@pytest.mark.parametrize(("shape", "dtype"), [((5, 7), np.float64), ((40, 200), np.float32)])
def test_the_stock_client_factorizes_a_batch(stock, shape, dtype):
    a = spd(*shape, dtype=dtype)
    result = stock.infer("cholesky", [tensor("a", a)], request_id='run "7"')
    assert result.get_response()["id"] == 'run "7"'
    assert result.as_numpy("info").tolist() == [0] * len(a)
    assert result.as_numpy("factor").dtype == dtype
    wanted = np.linalg.cholesky(a.astype(np.float64))
    assert np.abs(result.as_numpy("factor") - wanted).max() < 100 * np.finfo(dtype).eps


@pytest.mark.parametrize("binary_a", [False, True])
@pytest.mark.parametrize("binary_x", [False, True])
def test_json_and_bytes_mix(stock, client, binary_a, binary_x):
    a, b = spd(30, 40), np.arange(30 * 40 * 20, dtype=np.float32).reshape(30, 40, 20)
    outputs = [("info", not binary_x), ("x", binary_x)]
    result = stock.infer(
        "spd_solve",
        [tensor("b", b, not binary_a), tensor("a", a, binary_a)],
        outputs=[triton.InferRequestedOutput(*output) for output in outputs],
    )
    assert [output["name"] for output in result.get_response()["outputs"]] == ["info", "x"]
    assert result.as_numpy("info").tolist() == [0] * 30
    assert result.as_numpy("x").tolist() == client.call("spd_solve", a=a, b=b)["x"].tolist()


def test_settings_for_a_batcher_are_passed_over(stock):
    result = stock.infer("cholesky", [tensor("a", np.array([[4.0]]))], priority=1, timeout=10**6)
    assert result.as_numpy("factor").tolist() == [[2]]


def test_parameters_are_arguments_buffers_and_stores(stock, client):
    as_client = {"X-Numd-Client": client.name}
    a, b = spd(6, dtype=np.float64), np.ones(6)
    keep = {"upper": True, "store.factor": "U"}
    stored = stock.infer("cholesky", [tensor("a", a)], parameters=keep, headers=as_client)
    assert stored.as_numpy("factor") is None
    assert stored.as_numpy("info") == 0
    use = {"upper": True, "factor": "@U"}
    solved = stock.infer("cholesky_solve", [tensor("b", b)], parameters=use, headers=as_client)
    assert np.abs(a @ solved.as_numpy("x") - b).max() < 1e-12
    counted = stock.infer("arange", [], parameters={"out_shape": "2,2", "out_dtype": "f16"})
    assert counted.as_numpy("x").tolist() == [[0, 1], [2, 3]]


def test_a_failure_reaches_the_stock_client_as_its_message(stock):
    failure = pytest.importorskip("tritonclient.utils").InferenceServerException
    with pytest.raises(failure, match="not positive definite") as caught:
        stock.infer("cholesky", [tensor("a", -spd(3, 4))])
    assert caught.value.status() == "422"
    lenient = stock.infer(
        "cholesky",
        [tensor("a", -spd(2))],
        outputs=[triton.InferRequestedOutput("factor", binary_data=False)],
        parameters={"check": False},
    )
    assert np.isnan(lenient.as_numpy("factor")).all()


def test_a_singular_matrix_is_refused_with_its_index(post):
    a = {"name": "a", "datatype": "FP64", "shape": [2, 2, 2], "data": [4, 2, 2, 3, 2, 2, 2, 2]}
    b = {"name": "b", "datatype": "UINT32", "shape": [2, 2], "data": [1, 2, 1, 2]}
    status, reply = post({"inputs": [a, b]}, model="spd_solve")
    assert (status, reply["code"], reply["index"], reply["failed"]) == (422, "singular", 1, 1)


def test_tokens_guard_it(start_box):
    box = start_box()
    refusal = box.ask(None, "GET", "/v2")
    assert (refusal.status, refusal.json["code"]) == (401, "unauthorized")
    assert isinstance(refusal.json["error"], str)
    with triton.InferenceServerClient(box.daemon.url.removeprefix("http://")) as stock:
        assert not stock.is_server_ready()
        assert stock.is_server_ready(headers={"Authorization": f"Bearer {TOKENS['a']}"})


@pytest.mark.parametrize("state", ["live", "ready"])
def test_health_is_the_daemons_and_not_a_clients(start_box, state):
    box = start_box("--max-connections", "1")
    box.client("a").put("x", [1])
    assert box.ask("b", "GET", "/v2").status == 429
    for who in ("b", "watcher"):
        assert box.ask(who, "GET", f"/v2/health/{state}").json == {state: True}


def test_a_request_as_kserve_sends_it(post):
    status, reply = post({"id": "1", "model_name": "cholesky", "inputs": [INLINE]})
    assert (status, reply["outputs"][0]["data"][:3]) == (200, [2, 0, 1])


@pytest.mark.parametrize("more", [{}, {"headers": None}])
@pytest.mark.parametrize("content_type", ["np", "pd"])
def test_a_request_as_mlserver_sends_it(post, content_type, more):
    hint = {"content_type": content_type} | more
    request = {
        "parameters": hint | {"upper": True},
        "inputs": [INLINE | {"parameters": hint}],
        "outputs": [{"name": "factor", "parameters": hint}],
    }
    status, reply = post(request)
    assert (status, reply["outputs"][0]["data"][:3]) == (200, [2, 1, 0])
    request["inputs"] = [A | {"parameters": hint | BINARY["parameters"]}]
    assert post(request, BYTES) == (status, reply)


def test_a_call_that_has_stored_is_not_refused_for_its_long_id(start_box):
    box = start_box("--max-json", "2000")
    request = {
        "id": "\x01" * 255,
        "parameters": {"out_shape": "60", "out_dtype": "f32", "value": 1 / 3, "store.x": "x"},
        "outputs": [{"name": "x"}],
    }
    answer = box.ask("a", "POST", "/v2/models/fill/infer", request)
    assert answer.status == 200 and len(answer.body) > 2000
    assert box.client("a").get("x").shape == (60,)


STORING = {"store.factor": "L"}
HUGE = {"datatype": "UINT8", "shape": [2**62], "parameters": {"binary_data_size": 2**62}}


@pytest.mark.parametrize(
    ("request_", "tail", "status", "cause"),
    [
        (b"", None, 400, "empty"),
        ([1], None, 400, "must be an object"),
        ({"input": []}, None, 400, '"inputs"'),
        ({"inputs": []}, None, 400, "a is missing"),
        ({"inputs": [1]}, None, 400, "list of objects"),
        ({"inputs": [{}]}, None, 400, "item 0"),
        ({"inputs": [INLINE] * 100}, b"", 400, "more items"),
        ({"inputs": [INLINE, INLINE]}, None, 400, "twice"),
        ({"inputs": [A]}, None, 400, "either"),
        ({"inputs": [INLINE | BINARY]}, BYTES, 400, "either"),
        ({"inputs": [INLINE | {"name": "aa"}]}, None, 400, 'nearest valid one is "a"'),
        ({"inputs": [INLINE | {"datatype": "BYTES"}]}, None, 400, "BYTES is not supported"),
        ({"inputs": [INLINE | {"shape": [3, 3]}]}, None, 400, "holds 9 values"),
        ({"inputs": [INLINE | {"shape": [-1]}]}, None, 400, "-1"),
        ({"inputs": [BINARY]}, None, 400, LENGTH),
        ({"inputs": [BINARY]}, BYTES[:-1], 400, "truncated"),
        ({"inputs": [BINARY]}, BYTES + b"x", 400, "trailing"),
        ({"inputs": [BINARY | {"shape": [2, 3]}]}, BYTES, 400, "takes 24"),
        ({"inputs": [A | HUGE] * 4}, b"", 413, ""),
        ({"inputs": [INLINE], "id": 7}, None, 400, '"id"'),
        ({"inputs": [INLINE], "parameters": {"uper": True}}, None, 400, '"upper"'),
        ({"parameters": {"a": [[4]]}}, None, 400, "@NAME"),
        ({"parameters": {"a": "L"}}, None, 400, "as a parameter"),
        ({"parameters": {"a": "@absent"}}, None, 404, "absent"),
        ({"inputs": [INLINE], "outputs": [{"name": "facter"}]}, None, 400, '"factor"'),
        ({"inputs": [INLINE], "outputs": [{"name": "info"}] * 2}, None, 400, "twice"),
        (
            {"inputs": [INLINE], "outputs": [{"name": "jitter"}], "parameters": STORING},
            None,
            400,
            "no output jitter",
        ),
    ],
)
def test_a_bad_request_is_told_why_and_changes_nothing(post, client, request_, tail, status, cause):
    found, reply = post(request_, tail)
    assert (found, cause in reply["error"]) == (status, True), reply
    assert client.info()["memory_used"] == 0


@pytest.mark.parametrize(("length", "status"), [("0", 400), ("x", 400), (999, 400), (2**40, 413)])
def test_a_bad_header_length_is_refused(post, length, status):
    assert post({"inputs": [BINARY]}, BYTES, **{LENGTH: length})[0] == status
