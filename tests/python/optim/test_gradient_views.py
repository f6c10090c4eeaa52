"""Gradients that lie within one buffer."""

import numd
import numpy as np
import pytest
from numd._buffers import BufferView
from numd._http import Request

VIEW = {"buffer": "flat", "offset": 256, "dtype": "f32", "shape": [2, 3]}


@pytest.fixture
def optimizer(client):
    client.put("w", np.zeros((2, 3), np.float32))
    client.put("b", np.zeros(2, np.float32))
    halves, floats = np.arange(128, dtype="<f2"), np.arange(10, 16, dtype="<f4")
    client.put("flat", np.concatenate([halves.view(np.uint8), floats.view(np.uint8)]))
    return client.define_optimizer("run", "sgd", ["w", "b"], lr=1)


def test_each_has_its_own_place_dtype_and_shape(client, optimizer):
    optimizer.step(
        {"w": BufferView("flat", "f32", (2, 3), 256), "b": BufferView("flat", "f16", (2,), 0)}
    )
    assert client.get("w").tolist() == [[-10, -11, -12], [-13, -14, -15]]
    assert client.get("b").tolist() == [0, -1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"offset": 4}, "multiple of 256"),
        ({"offset": -256}, "offset"),
        ({"offset": None}, 'needs "offset"'),
        ({"offset": 512}, "past the end"),
        ({"offset": 2**62}, "offset"),
        ({"dtype": "f64"}, "past the end"),
        ({"dtype": "i32"}, "not a float type"),
        ({"dtype": None}, 'needs "dtype"'),
        ({"shape": [6]}, "its shape is"),
        ({"shape": [2**40, 2**40]}, "shape"),
        ({"buffer": 1}, "must be a string"),
        ({"buffer": "absent"}, "absent"),
        ({"buffer": "w", "offset": 0}, "itself a parameter"),
        ({"stride": 1}, "stride"),
    ],
)
def test_refusals(client, optimizer, change, words):
    request = Request.of_json("POST", "/v1/optimizers/run/step", {"grads": {"w": VIEW | change}})
    with pytest.raises(numd.Error, match=words) as refusal:
        client._transport.json(request)
    assert 'the gradient of "w"' in str(refusal.value)
    assert optimizer.describe()["step"] == 0
