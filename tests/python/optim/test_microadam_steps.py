"""MicroAdam through the daemon, against recorded runs and against NumPy."""

import numd
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from window_rules import (
    SMALL,
    MicroAdam,
    assert_window_is_recorded,
    change_error,
    define,
    normal,
    recorded_case,
    state_of,
)


@pytest.mark.parametrize(
    "name", ["default", "alpha", "blocks", "odd_decay", "small_blocks", "ties"]
)
def test_recorded_runs(client, data, name):
    options, recorded = recorded_case(data, f"microadam_{name}")
    optimizer = define(client, "microadam", recorded["p0"], **options)
    for grad in recorded["grads"]:
        optimizer.step({"w": grad})

    state = state_of(optimizer)
    assert torch.equal(state["w:error"], recorded["codes"])
    assert torch.equal(state["w:error.lo"], recorded["lo"])
    assert torch.equal(state["w:error.hi"], recorded["hi"])
    assert_window_is_recorded(state, "w", options, recorded)
    assert (state["w"] == recorded["p"]).double().mean() >= 0.999
    assert change_error(state["w"], recorded["p"], recorded["p0"]) <= 2e-3


def follow_numpy(client, start, master=False, **changes):
    """Eight steps, after which the error is NumPy's exactly. Returns the weights' error."""
    options = SMALL["microadam"] | changes
    optimizer = define(client, "microadam", start, master=master, **options)
    reference = MicroAdam(start.double().numpy(), **options)
    for grad in normal(1, 8, len(start)):
        optimizer.step({"w": grad})
        reference.step(grad)

    state = state_of(optimizer)
    packed = state["w:error"].numpy()
    assert_array_equal(np.stack([packed >> 4, packed & 15], 1).flat[: len(start)], reference.codes)
    assert_array_equal(state["w:error.lo"].float(), reference.lo)
    assert_array_equal(state["w:error.hi"].float(), reference.hi)
    return change_error(state["w:master" if master else "w"], reference.weights, start)


def weights_of(count, dtype=torch.float32):
    return torch.from_numpy(normal(0, count, scale=0.05)).to(dtype)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"alpha": 0.3, "weight_decay": 0.1},
        {"m": 1, "betas": [0.5, 0.7], "eps": 1e-3},
        {"m": 20, "quant_block": 100000, "topk_block": 29056},
        {"density": 1, "quant_block": 1, "topk_block": 1},
    ],
    ids=str,
)
def test_f32_parameters_follow_numpy(client, changes):
    assert follow_numpy(client, weights_of(1001), **changes) <= 1e-5


def test_f16_parameters_follow_numpy_to_their_own_rounding(client):
    assert follow_numpy(client, weights_of(1001, torch.float16)) <= 1e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_master_follows_numpy_as_f32_does(client, dtype):
    assert follow_numpy(client, weights_of(1001, dtype), master=True) <= 1e-5
    state = state_of(client.optimizer("run"))
    assert torch.equal(state["w"], state["w:master"].to(dtype))


def test_a_finite_gradient_that_would_overflow_the_error_is_refused(client):
    optimizer = define(client, "microadam", torch.ones(4), lr=0.1, density=0.25)
    huge, before = np.array([3e38, -3e38, 2e38, -2e38], np.float32), optimizer.export_state()
    with pytest.raises(numd.NonFiniteGradient, match="could overflow"):
        optimizer.step({"w": huge})
    assert optimizer.export_state() == before
    optimizer.step({"w": huge}, clip_norm=1e6)
    assert client.get("w") == pytest.approx([0.9, 1, 1, 1])


def test_a_block_can_keep_more_than_1024_elements(client):
    assert follow_numpy(client, weights_of(70001), topk_block=65536, density=0.25) <= 1e-5


def test_a_parameter_without_a_gradient_stands_still_and_keeps_its_own_count(client):
    starts = {"w": normal(0, 200), "late": normal(1, 90)}
    client.put_many(starts)
    optimizer = client.define_optimizer("run", "microadam", list(starts), **SMALL["microadam"])
    references = {name: MicroAdam(start, **SMALL["microadam"]) for name, start in starts.items()}
    for number in range(7):
        names = list(starts) if number % 2 else ["w"]
        grads = {name: normal(10 + number, len(starts[name])) for name in names}
        optimizer.step(grads)
        for name, grad in grads.items():
            references[name].step(grad)

    state = state_of(optimizer)
    assert (state["w:step"], state["late:step"]) == (7, 3)
    for name, start in starts.items():
        assert change_error(state[name], references[name].weights, start) <= 1e-4


def bytes_per_parameter(client, counts):
    params = [client.zeros(f"p{i}", count, "bf16") for i, count in enumerate(counts)]
    optimizer = client.define_optimizer("run", "microadam", params, lr=1e-3)
    return optimizer.describe()["state_bytes"] / sum(counts)


def test_the_state_of_a_large_tensor_is_under_a_byte_a_parameter(client):
    assert 0.9 <= bytes_per_parameter(client, [3_000_001]) <= 0.92


@pytest.mark.large
def test_the_state_of_gpt2_medium_is_under_a_byte_a_parameter(client):
    width = 1024
    matrices = [n * width * width for n in (3, 1, 4, 4)]
    vectors = [n * width for n in (3, 1, 4, 1, 1, 1, 1, 1)]
    counts = [50257 * width, 1024 * width, *(matrices + vectors) * 24, width, width]
    assert sum(counts) == 354_823_168
    assert 0.9 <= bytes_per_parameter(client, counts) <= 0.92
