"""Optimizers against bitsandbytes' own results, and against cases worked on paper."""

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from recorded import load_case, relative_error

FILES = [
    *("adagrad_8bit", "adam_8bit", "adam_static8", "adamw_8bit", "adamw_8bit_bf16"),
    *("ademamix_32bit", "ademamix_8bit", "lamb_32bit", "lars_32bit", "lion_32bit", "lion_8bit"),
    *("momentum_8bit", "momentum_static8", "rmsprop_8bit"),
]
# The slots that a file stacks in state1 and in state2.
ADAM_SLOTS = [["exp_avg"], ["exp_avg_sq"]]
SLOTS = {
    "sgd": [["momentum_buffer"]],
    "lars": [["momentum_buffer"]],
    "rmsprop": [["square_avg"]],
    "adagrad": [["sum"]],
    "lion": [["exp_avg"]],
    "adam": ADAM_SLOTS,
    "adamw": ADAM_SLOTS,
    "lamb": ADAM_SLOTS,
    "ademamix": [["exp_avg", "exp_avg_slow"], ["exp_avg_sq"]],
}
NOT_SETTINGS = {"op", "optimizer", "state", "dtype", "n", "steps", "blocksize"}


def check_weights(ours, case, reference):
    """By element: a norm would be swamped where bitsandbytes rounds a second moment to zero."""
    moved = (reference["p"].double() - reference["p0"]).abs()
    error = (ours.double() - reference["p"]).abs() / (moved + moved.median())
    bound, share = (1e-3, 1 if case["state"] == "f32" else 0.995)
    if case["dtype"] == "bf16":
        bound, share = 2e-3, 0.99
    assert error.isfinite().all()
    assert (error <= bound).double().mean() >= share, f"the worst is {error.max()}"


def check_codes(codes, absmax, their_codes, their_absmax):
    assert relative_error(absmax, their_absmax) <= 1e-3
    assert torch.equal(absmax == 0, their_absmax == 0)
    block = 256 if len(absmax) > 1 else len(codes)
    meaningful = (their_absmax != 0).repeat_interleave(block)[: len(codes)]
    distance = (codes.int() - their_codes.int()).abs()[meaningful]
    assert (distance != 0).double().mean() <= 0.005, f"the worst is {distance.max()} codes off"


@pytest.mark.parametrize("name", FILES)
def test_bitsandbytes(client, data, name):
    case, reference = load_case(data, name)
    settings = {key: value for key, value in case.items() if key not in NOT_SETTINGS}
    settings["state"] = case["state"].replace("f32", "fp32")
    client.put("p", reference["p0"])
    optimizer = client.define_optimizer("run", case["optimizer"], ["p"], master=False, **settings)
    for grad in reference["grads"]:
        optimizer.step({"p": grad.to(reference["p0"].dtype)})

    state = safetensors.torch.load(optimizer.export_state(params=True))
    assert state["p:step"] == case["steps"]
    check_weights(state["p"], case, reference)
    for number, slots in enumerate(SLOTS[case["optimizer"]], 1):
        for row, slot in enumerate(slots):
            theirs = reference[f"state{number}"].reshape(len(slots), -1)[row]
            if case["state"] == "f32":
                assert relative_error(state[f"p:{slot}"], theirs) <= 2e-4, slot
            else:
                absmax = reference[f"absmax{number}"].reshape(len(slots), -1)[row]
                check_codes(state[f"p:{slot}"], state[f"p:{slot}.absmax"], theirs, absmax)


def test_percentile_clipping(client, data):
    """From zero, plain SGD with lr 1 leaves the clipped gradient, negated."""
    case, reference = load_case(data, "percentile_clipping")
    zeros = torch.zeros_like(reference["grads"][0])
    optimizer = client.define_optimizer(
        "run", "sgd", [client.put("p", zeros)], lr=1, percentile_clipping=case["percentile"]
    )
    for grad, scale in zip(reference["grads"], reference["gnorm_scale"], strict=True):
        client.put("p", zeros)
        optimizer.step({"p": grad})
        assert relative_error(-torch.from_numpy(client.get("p")), grad * scale) <= 1e-5
    history = safetensors.torch.load(optimizer.export_state())["p:grad_norm_history"]
    torch.testing.assert_close(history, reference["history"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("zeros", [1, 7])
def test_first_gradients_of_zeros_do_not_freeze_a_clipped_parameter(client, zeros):
    p = client.zeros("p", 1, "f32")
    optimizer = client.define_optimizer("run", "sgd", [p], lr=1, percentile_clipping=5)
    for grad in [0] * zeros + [2, 2, 8]:
        optimizer.step({p: [grad]})
    assert_array_equal(client.get(p), [-6])


@pytest.mark.parametrize(
    ("algorithm", "start", "grad", "settings", "expected"),
    [
        ("adamw", [1], [1], {"weight_decay": 0.5}, [0.85]),
        ("lion", [1], [-0.01], {"weight_decay": 0.5}, [1.05]),
        ("lamb", [3, 4], [1, 1], {"max_unorm": 0.1}, [2.96464, 3.96464]),
    ],
)
def test_worked_examples(client, algorithm, start, grad, settings, expected):
    p = client.put("p", start, dtype="f32")
    client.define_optimizer("run", algorithm, [p], lr=0.1, **settings).step({p: grad})
    assert_allclose(client.get(p), expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize(("master", "expected"), [(True, 0.9), (False, 1.0)])
def test_small_updates_add_up_in_a_master_copy(client, master, expected):
    p = client.put("p", [1], dtype="bf16")
    optimizer = client.define_optimizer("run", "sgd", [p], lr=1e-3, master=master)
    for _ in range(100):
        optimizer.step({p: [1]})
    assert_array_equal(client.get(p, widen=True), torch.tensor([expected]).bfloat16().float())


@pytest.mark.parametrize(
    ("state", "low", "high"),
    [("fp32", -1.68, -1.66), ("blockwise8", -10, -0.9), ("static8", -10, -0.9)],
)
def test_a_tiny_second_moment_causes_no_jump(client, state, low, high):
    """Rounded to zero beside its mean, it would send p[1] to about -4205."""
    p, grad = client.zeros("p", 256, "f32"), np.zeros(256, "f4")
    optimizer = client.define_optimizer("run", "adam", [p], lr=1, state=state, min_8bit_size=0)
    optimizer.step({p: np.concatenate([[1, 1e-4], grad[2:]])})
    optimizer.step({p: grad})
    assert low < client.get(p)[1] < high


@pytest.mark.parametrize("state", ["blockwise8", "static8"])
def test_centered_rmsprop_does_not_divide_by_a_variance_that_rounding_took(client, state):
    random = np.random.default_rng(0)
    scales = 10 ** random.uniform(-3, 0, 4096)
    client.zeros("w", (4096,), "f32")
    optimizer = client.define_optimizer(
        "run", "rmsprop", ["w"], lr=1e-3, centered=True, state=state
    )
    for _ in range(300):
        optimizer.step({"w": scales * random.normal(1, 1, 4096)})
    assert np.abs(client.get("w")).max() < 10  # fp32 state ends near 0.4
