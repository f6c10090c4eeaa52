"""POST /v1/programs, on the wire."""

import io
import json
import random
from contextlib import closing
from http.client import HTTPConnection
from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import load, save

SPD = [[4.0, 2.0], [2.0, 10.0]]
FACTOR = {"op": "cholesky", "a": "a", "as": "l"}
SOLVE = {"op": "cholesky_solve", "factor": "l", "b": "b", "as": "x"}
INPUTS = {"a": SPD, "b": [2, 10]}
MIB = 1 << 20


def post(client, body, headers=None):
    with closing(HTTPConnection(client.url.removeprefix("http://"), timeout=120)) as connection:
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request(
            "POST", "/v1/programs", data, {"X-Numd-Client": client.name, **(headers or {})}
        )
        reply = connection.getresponse()
        return reply.status, reply.read()


def program(*calls, inputs=INPUTS, returns=("x",), **rest):
    return {"inputs": inputs, "calls": calls, "return": returns, **rest}


def run(client, body):
    status, reply = post(client, body, {"Accept": "application/x-safetensors"})
    assert status == 200, reply
    return load(reply)


def refusal(client, body, headers=None):
    status, reply = post(client, body, headers)
    assert status >= 400
    return json.loads(reply)["error"]


def spd(n, seed=0, least=1.0, dtype="f4"):
    """Its eigenvalues run from least to 2."""
    q, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))
    a = q * np.geomspace(least, 2, n) @ q.T
    return ((a + a.T) / 2).astype(dtype)


def test_values_are_returned_and_stored(client):
    client.put("targets", [2.0, 10.0])
    inputs = {"a": SPD, "b": {"buffer": "targets"}}
    status, reply = post(
        client, program(FACTOR, SOLVE, inputs=inputs, returns=["x", "l.info"], store={"l": "L"})
    )
    assert status == 200
    assert {name: value["data"] for name, value in json.loads(reply).items()} == {
        "x": [0, 1],
        "l.info": 0,
    }
    assert client.get("L").tolist() == [[2, 0], [1, 3]]


def test_a_file_holds_the_inputs_and_any_format_the_reply(client):
    rest = {"calls": [FACTOR, SOLVE | {"b": "layer.bias"}], "return": ["x"]}
    file = save({"a": np.array(SPD), "layer.bias": np.array([2.0, 10])}, {"numd": json.dumps(rest)})
    assert load(post(client, file)[1])["x"].tolist() == [0, 1]
    assert np.load(io.BytesIO(post(client, file, {"Accept": "application/x-npy"})[1])).tolist() == [
        0,
        1,
    ]
    two = program(FACTOR, SOLVE, returns=["x", "l"], store={"l": "L"})
    assert refusal(client, two, {"Accept": "application/x-npy"})["code"] == "not_acceptable"
    assert client.buffers() == []


def test_an_input_can_be_returned_and_stored_and_is_never_overwritten(client):
    zero = {"op": "sparse_zero", "x": "v", "indices": [0], "topk_block": 2, "k": 1, "as": "z"}
    inputs = {"v": {"dtype": "f32", "data": [1, 2]}}
    got = run(client, program(zero, inputs=inputs, returns=["z", "v"], store={"v": "kept"}))
    assert (got["z"].tolist(), got["v"].tolist(), client.get("kept").tolist()) == (
        [0, 2],
        [1, 2],
        [1, 2],
    )


def test_names_stay_text(client):
    name = 'a "quoted" \\ name é'
    assert list(json.loads(post(client, program(FACTOR | {"as": name}, returns=[name]))[1])) == [
        name
    ]


def test_an_output_that_is_not_made_leaves_out_the_optional_input_of_its_name(client):
    parts = {key: f"q.{key}" for key in ("q", "absmax", "nested_absmax", "nested_offset", "code")}
    calls = {"op": "quantize", "x": [0, 2], "as": "q"}, {"op": "dequantize", **parts, "as": "x"}
    assert run(client, program(*calls))["x"].tolist() == [0, 2]
    error = refusal(client, program(calls[0], calls[1] | {"nested_code": "q.code"}))
    assert error["call"] == 0 and "no output code" in error["message"]


def test_a_list_whose_length_the_data_decides_can_be_passed_on(client):
    x = {"dtype": "f32", "data": [[1, 9, 2], [3, 1, 8]]}
    calls = (
        {"op": "int8_quantize", "x": "x", "threshold": 6, "as": "q"},
        {"op": "int8_columns", "a": "w", "indices": "q.outlier_columns", "as": "c"},
    )
    got = run(client, program(*calls, inputs={"x": x, "w": [[5, 6, 7]]}, returns=["c"]))
    assert got["c"].tolist() == [[6, 7]]


@pytest.mark.parametrize(
    ("body", "call", "words"),
    [
        (program(FACTOR, SOLVE, inputs={"a": [[-1]], "b": [1]}), 0, "call 0 (cholesky): the"),
        (program(FACTOR, SOLVE, inputs={"a": SPD, "b": [1, 2, 3]}), 1, "b has shape [3]"),
        # Shapes are checked before any data is.
        (program(FACTOR, SOLVE, inputs={"a": [[-1]], "b": [1, 2, 3]}), 1, "b has shape [3]"),
        (program(FACTOR, SOLVE | {"factor": "ll"}), 1, '"ll"'),
        (program(FACTOR | {"a": "@L"}), 0, '{"buffer": NAME}'),
        (program(SOLVE, FACTOR), 0, '"l"'),
        (program(FACTOR | {"a": "l"}), 0, '"l"'),
        (program(FACTOR, SOLVE | {"b": "l.nothing"}), 1, '"nothing"'),
        (program(FACTOR, SOLVE | {"b": {"buffer": "absent"}}), 1, '"absent"'),
        (program(FACTOR, SOLVE | {"b": None}), 1, "the input b is missing"),
        (program(FACTOR, SOLVE | {"as": "l"}), 1, "already names"),
        (program(FACTOR, SOLVE | {"as": "x.y"}), 1, "has a dot"),
        (program(FACTOR, SOLVE | {"uper": True}), 1, '"upper"'),
        (program(FACTOR, SOLVE | {"store": {"x": "X"}}), 1, "belongs to the whole program"),
        (program(FACTOR, {"op": "cholesky_solv"}), 1, '"cholesky_solve"'),
        (program(FACTOR, "solve"), 1, "a call is an object"),
        (program(FACTOR, SOLVE, returns=["l.jitter"]), 0, "no output jitter"),
        (program(FACTOR, SOLVE, returns=["y"]), None, "return: "),
        (program(FACTOR, SOLVE, returns=["x", "x"]), None, "listed twice"),
        (program(FACTOR, SOLVE, returns="x"), None, "return must be a list"),
        (program(FACTOR, SOLVE, store={"x": "L", "l": "L"}), None, "two outputs"),
        (program(FACTOR, SOLVE, inputs=INPUTS | {"l.info": [1]}, returns=["l.info"]), None, "both"),
        (program(), None, "calls must be a list"),
        (program(*[{"op": "fill", "out_shape": []}] * 1025), None, "may have 1024 calls"),
        (program(FACTOR, SOLVE, retrun=[]), None, '"return"'),
    ],
)  # fmt: skip
def test_a_failure_names_its_call_and_stores_nothing(client, body, call, words):
    client.put("L", [7.0])
    error = refusal(client, {"store": {"a": "L"}} | body)
    assert error.get("call") == call and words in error["message"], error
    assert len(client.buffers()) == 1 and client.get("L") == [7]


@pytest.mark.parametrize("body", [b"", b"[1]", save({"a": np.ones(1)}), {"calls": [FACTOR]}])
def test_what_is_no_program_is_refused(client, body):
    assert refusal(client, body)["code"] in ("bad_request", "bad_argument")


def squarings(count, source="x"):
    names = [source, *(f"y{i}" for i in range(count))]
    return [{"op": "mul", "a": a, "b": a, "as": b} for a, b in pairwise(names)]


def test_the_first_failure_is_reported_though_its_memory_was_reused(client):
    calls = [
        {"op": "fill", "out_shape": [2, 2], "value": 1e30, "as": "x"},
        *squarings(1),
        {"op": "quantize", "x": "y0"},
        {"op": "fill", "out_shape": [2, 2], "value": -1, "as": "a"},
        FACTOR,
        {"op": "estimate_quantiles", "x": [float("nan")] * 5000},
    ]
    error = refusal(client, program(*calls, inputs={}, returns=["l"]))
    assert error["call"] == 2 and "x: element 0 is inf" in error["message"]


@pytest.mark.parametrize("growing", [False, True])
def test_a_long_program_needs_only_the_memory_of_its_live_values(start_daemon, growing):
    client = start_daemon("--memory", "4MiB").client()
    calls = [{"op": "fill", "out_shape": [MIB // 4], "value": -1, "as": "x"}, *squarings(1023)]
    if growing:
        calls = [calls[0] | {"out_shape": [MIB // 4 + i], "as": f"y{i}"} for i in range(1023)]
    got = run(client, program(*calls, inputs={}, returns=["y1022"]))
    assert (got["y1022"] == (-1 if growing else 1)).all()
    assert client.info()["memory_used"] == 0


def random_call(chance, values):
    """values has the names of matrices of each kind: "spd", "factor" and "any"."""
    pick = {kind: chance.choice(names) for kind, names in values.items()}
    return chance.choice([
        ("factor", "factor", {"op": "cholesky", "a": pick["spd"]}),
        ("factor", "factor", {"op": "cholesky", "a": "singular", "jitter": 0.01}),
        ("any", "factor", {"op": "cholesky", "a": "singular", "check": False}),
        ("spd", "inverse", {"op": "cholesky_inverse", "factor": pick["factor"]}),
        ("any", "x", {"op": "cholesky_solve", "factor": pick["factor"], "b": pick["any"]}),
        ("any", "x", {"op": "spd_solve", "a": pick["spd"], "b": pick["any"]}),
        ("any", "x", {"op": "spd_solve", "a": "doubtful", "b": pick["any"], "precision": "fast"}),
        ("any", "x", {"op": "spd_solve", "a": "doubtful", "b": pick["any"]}),
        ("any", "y", {"op": "mul", "a": pick["spd"], "b": pick["any"]}),
        ("any", "y", {"op": "linear", "x": pick["factor"], "weight": pick["any"]}),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(12))
def test_a_program_gives_the_bits_of_its_calls_one_by_one(client, seed):
    chance = random.Random(seed)
    n = chance.choice([3, 50, 170])
    inputs = {"a": spd(n, seed), "doubtful": spd(n, seed, 1e-4), "singular": np.ones((n, n), "f4")}
    inputs["l"] = np.linalg.cholesky(inputs["a"])
    for name, array in inputs.items():
        client.put(name, array)
    values, calls = {"spd": ["a"], "factor": ["l"], "any": ["a"]}, []
    for name in (f"v{i}" for i in range(14)):
        kind, output, call = random_call(chance, values)
        tensors = {
            key: {"buffer": call[key]} for key in ("a", "b", "factor", "x", "weight") if key in call
        }
        run(
            client,
            program(
                call | tensors | {"as": "v"}, inputs={}, returns=[], store={f"v.{output}": name}
            ),
        )
        values[kind].append(name)
        calls.append(call | {"as": name})

    returns = ["v13", *chance.sample([call["as"] for call in calls[:-1]], 3)]
    got = run(client, save(inputs, {"numd": json.dumps({"calls": calls, "return": returns})}))
    assert {name: got[name].tobytes() for name in returns} == {
        name: client.get(name).tobytes() for name in returns
    }


def test_preconditions_are_about_what_is_stored(client):
    body = program(FACTOR, SOLVE, store={"l": "L"}, ttl=600)
    assert post(client, body, {"If-None-Match": "*"})[0] == 200
    assert refusal(client, body, {"If-None-Match": "*"})["code"] == "exists"
