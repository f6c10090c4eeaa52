"""M-FAC through the daemon, against recorded runs and against the closed form in float64."""

import numd
import numpy as np
import pytest
import safetensors.torch
import torch
from window_rules import (
    SMALL,
    Mfac,
    assert_window_is_recorded,
    bits_of,
    change_error,
    define,
    metadata_of,
    normal,
    recorded_case,
    state_of,
)

SPARSITY = {"mfac": {}, "sparse_mfac": {"density": 0.1, "topk_block": 700}}
both = pytest.mark.parametrize("algorithm", SPARSITY)


@pytest.mark.parametrize(
    ("algorithm", "name", "bound"),
    [
        ("mfac", "dense_mfac_default", 3e-4),
        ("mfac", "dense_mfac_damped", 3e-4),
        ("sparse_mfac", "sparse_mfac_f32", 3e-4),
        ("sparse_mfac", "sparse_mfac_bf16", 1e-2),
    ],
)
def test_recorded_runs(client, data, algorithm, name, bound):
    options, recorded = recorded_case(data, name)
    optimizer = define(client, algorithm, recorded["p0"], **options)
    for grad in recorded["grads"]:
        if optimizer.step({"w": grad}).step == 5:
            assert change_error(client.get("w"), recorded["p5"], recorded["p0"]) <= bound

    state = state_of(optimizer)
    assert change_error(state["w"], recorded["p"], recorded["p0"]) <= bound
    if algorithm == "sparse_mfac":
        assert torch.equal(state["/group0:error"], recorded["error"])
        assert_window_is_recorded(state, "/group0", options, recorded)


def gradients(steps, count):
    """Their squared norms are about 10, far above m times damp."""
    return normal(1, steps, count, scale=(10 / count) ** 0.5)


def follow(client, optimizer, reference, grads):
    start = reference.weights.copy()
    for grad in grads:
        optimizer.step({"w": grad})
        reference.step(grad)
    assert change_error(client.get("w"), reference.weights, start) <= 1e-4


def follow_closed_form(client, algorithm, count, steps, **options):
    start = np.zeros(count, np.float32)
    optimizer = define(client, algorithm, start, damp=1e-6, **options)
    follow(client, optimizer, Mfac(start, damp=1e-6, **options), gradients(steps, count))


@both
@pytest.mark.parametrize("m", [1, 7, 96])
def test_a_window_of_any_length_fills_and_wraps(client, algorithm, m):
    follow_closed_form(client, algorithm, 1501, m + 9, m=m, **SPARSITY[algorithm])


@both
@pytest.mark.large
def test_a_window_longer_than_1024_fills_and_wraps(client, algorithm):
    """All but its last rows are imported, since each would take a factorization."""
    m, count, imported = 1500, 2501, 1498
    options = {"m": m, "damp": 1e-6, **SPARSITY[algorithm]}
    start, grads = np.zeros(count, np.float32), gradients(m + 3, count)
    reference = Mfac(start, **options)
    positions = np.stack([reference.remember(grad) for grad in grads[:imported]])
    reference.gram = reference.rows @ reference.rows.T

    file = define(client, algorithm, start, **options).export_state()
    state = safetensors.torch.load(file)
    arrays = {name.removeprefix("/group0:"): tensor.numpy() for name, tensor in state.items()}
    arrays["step"][...] = arrays["w:step"][...] = imported
    arrays["gram"][:] = reference.gram
    arrays["window"][:imported] = np.take_along_axis(reference.rows[:imported], positions, 1)
    if algorithm == "sparse_mfac":
        arrays["window.indices"][:imported] = positions % options["topk_block"]
        arrays["error"][:] = reference.error
    filled = safetensors.torch.save(state, metadata_of(file) | {"step": str(imported)})
    follow(client, client.import_optimizer("run", filled), reference, grads[imported:])


@pytest.mark.parametrize("state_dtype", ["f32", "bf16"])
def test_small_damping_costs_no_accuracy(client, state_dtype):
    sparsity = SPARSITY["sparse_mfac"]
    follow_closed_form(client, "sparse_mfac", 1501, 40, m=32, state_dtype=state_dtype, **sparsity)


@pytest.mark.parametrize("topk_block", [58112, 65536])
def test_a_block_can_have_indices_above_32767_and_keep_more_than_1024(client, topk_block):
    follow_closed_form(client, "sparse_mfac", 70001, 5, m=3, density=0.05, topk_block=topk_block)
    file = client.optimizer("run").export_state()
    assert (safetensors.torch.load(file)["/group0:window.indices"] < 0).any()
    assert client.import_optimizer("run", file).steps == 5


def test_a_group_can_be_smaller_than_one_block(client):
    follow_closed_form(client, "sparse_mfac", 300, 6, m=4, density=0.01)


@both
def test_each_group_has_one_window_over_its_parameters_in_their_order(client, algorithm):
    sizes = {"c": 70, "void": 0, "a": 131, "b": 50, "nothing": 0}
    client.put_many({name: normal(size, size, scale=0.01) for name, size in sizes.items()})
    groups = [
        {"params": ["c", "void", "a"], "weight_decay": 0.5},
        {"params": []},
        {"params": ["nothing"]},
        {"params": ["b"], "damp": 3},
    ]
    optimizer = client.define_optimizer("run", algorithm, groups=groups, **SMALL[algorithm])
    grads = [{name: normal(i + n, n) for name, n in sizes.items()} for i in range(5)]
    before = client.get_many()
    for each in grads:
        optimizer.step(each, groups=[{"lr": 0.2}, {}, {}, {}])
    after = client.get_many()

    for names, changes in [("ca", {"weight_decay": 0.5, "lr": 0.2}), ("b", {"damp": 3})]:
        start, end, *joined = (
            np.concatenate([tensors[name] for name in names]) for tensors in (before, after, *grads)
        )
        reference = Mfac(start, **SMALL[algorithm] | changes)
        for grad in joined:
            reference.step(grad)
        assert change_error(end, reference.weights, start) <= 1e-4


@both
def test_every_gradient_is_needed(client, algorithm):
    client.put_many({"w": normal(0, 9), "b": normal(1, 3), "w.grad": normal(2, 9)})
    optimizer = client.define_optimizer("run", algorithm, ["w", "b"], **SMALL[algorithm])
    before = bits_of(optimizer)
    for grads in (None, {"w": normal(2, 9)}):
        with pytest.raises(numd.BadArgument, match=r'every parameter\'s gradient.*"b"'):
            optimizer.step(grads)
    assert bits_of(optimizer) == before


@both
@pytest.mark.parametrize("groups", [["ba", "c"], ["a", "bc"], ["abc"], ["ab", "c", ""]], ids=str)
def test_the_groups_and_their_order_cannot_be_redefined(client, algorithm, groups):
    def define_as(names):
        listed = [{"params": list(group)} for group in names]
        return client.define_optimizer("run", algorithm, groups=listed, **SMALL[algorithm])

    client.put_many({name: normal(0, 5) for name in "abc"})
    define_as(["ab", "c"])
    with pytest.raises(numd.Conflict, match="groups"):
        define_as(groups)


@both
def test_a_failed_factorization_changes_nothing_and_more_damping_mends_it(client, algorithm):
    client.put_many({"a": normal(0, 64), "b": normal(1, 64)})
    groups = [{"params": []}, {"params": ["a"]}, {"params": ["b"]}]
    options = SMALL[algorithm] | {"damp": 1e-20}
    optimizer = client.define_optimizer("run", algorithm, groups=groups, **options)
    repeated = np.eye(64, dtype=np.float32)[5]
    optimizer.step({"a": normal(2, 64), "b": repeated})
    before = bits_of(optimizer)

    grads = {"a": normal(3, 64), "b": repeated}
    with pytest.raises(numd.NotPositiveDefinite, match=r"group 2.*raise damp") as refusal:
        optimizer.step(grads)
    assert (refusal.value.status, refusal.value.index) == (422, 2)
    assert bits_of(optimizer) == before
    assert optimizer.step(grads, damp=1e-3).step == 2


@both
def test_an_unchecked_nan_never_enters_the_window(client, algorithm):
    optimizer = define(client, algorithm, normal(0, 64), **SMALL[algorithm])
    before = bits_of(optimizer)
    with pytest.raises(numd.NotPositiveDefinite, match="not finite"):
        optimizer.step({"w": np.full(64, np.nan, np.float32)}, check=False)
    assert bits_of(optimizer) == before
