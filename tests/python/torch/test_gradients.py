"""Backward passes, against finite differences and torch.linalg; and where there is none."""

import subprocess
import sys
from functools import partial

import numd
import pytest
import torch
from daemons import BACKEND
from gradient_cases import (
    REFERENCES,
    N,
    gradients,
    inputs_for,
    leaves,
    matrices_for,
    normal,
    symmetric,
)
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

SOLVES = [op for op in REFERENCES if op.endswith("solve")]
WITH_UPPER = [op for op in REFERENCES if op != "cholesky_logdet"]


@pytest.mark.parametrize("op", REFERENCES)
@pytest.mark.parametrize("batch", [(), (2, 1)], ids=str)
def test_plain_leaves_pass_gradcheck_and_match_torch(client, op, batch):
    method, inputs = getattr(client, op), inputs_for(op, *batch)
    assert gradcheck(method, leaves(*inputs))
    assert gradgradcheck(method, leaves(*inputs), fast_mode=bool(batch))
    assert_close(gradients(method, *inputs), gradients(REFERENCES[op], *inputs))


@pytest.mark.parametrize("op", WITH_UPPER)
@pytest.mark.parametrize("upper", [False, True])
def test_the_unread_triangle_has_no_gradient(client, op, upper):
    method = partial(getattr(client, op), upper=upper)
    matrices, *b = inputs_for(op, 2, upper=upper)
    unread = torch.ones(N, N, dtype=torch.bool, device=BACKEND).triu(1)
    unread = unread.T if upper else unread
    inputs = [matrices.masked_fill(unread, torch.nan), *b]
    assert gradcheck(method, leaves(*inputs))
    assert gradgradcheck(method, leaves(*inputs), fast_mode=True)
    assert not gradients(method, *inputs)[0][:, unread].any()


@pytest.mark.parametrize("upper", [None, True])
def test_transposed_solves(client, upper):
    method = partial(client.triangular_solve, upper=upper, transpose=True)
    assert gradcheck(method, leaves(*inputs_for("triangular_solve", upper=upper)))


@pytest.mark.parametrize("op", SOLVES)
@pytest.mark.parametrize(
    ("batch", "b"),
    [((), (N,)), ((N,), (N, N)), ((), (N, N, N)), ((), (2, 1, N, 1)), ((0,), (0, N)), ((), (N, 0))],
    ids=str,
)
def test_vectors_and_shared_matrices(client, op, batch, b):
    def reference(matrices, b):
        if b.ndim < matrices.ndim:
            return reference(matrices, b[..., None])[..., 0]
        return REFERENCES[op](matrices.expand(*b.shape[:-2], N, N), b)

    inputs = matrices_for(op, *batch), normal(*b)
    assert_close(gradients(getattr(client, op), *inputs), gradients(reference, *inputs))


@pytest.mark.parametrize("op", ["cholesky", "spd_solve"])
def test_each_matrix_is_differentiated_as_it_was_read(client, op):
    a, *b = inputs_for(op, 3)
    a[1], a[2] = a[1].tril(), a[2].diag().diag()
    method = getattr(client, op)
    assert gradcheck(method, leaves(a, *b))
    whole, lower, diagonal = gradients(method, a, *b)[0]
    assert torch.equal(whole, whole.T) and torch.equal(diagonal, diagonal.T)
    assert torch.equal(lower, lower.tril())


@pytest.mark.parametrize("correlation", [5e-5, 5e-3, 0.5])
def test_following_the_gradient_changes_no_value(client, correlation):
    a = torch.tensor([[1, 0], [correlation, 1]], dtype=torch.float64)
    assert_close(client.cholesky(*leaves(a)), client.cholesky(a), rtol=1e-14, atol=0)


@pytest.mark.parametrize("op", WITH_UPPER)
def test_without_check_the_lower_triangle_is_what_counts(client, op):
    matrices, *b = inputs_for(op)
    inputs = leaves(matrices + 100 * normal(N, N).triu(1), *b)
    assert gradcheck(partial(getattr(client, op), check=False), inputs)


def test_logdet_of_an_upper_factor(client):
    assert gradcheck(client.cholesky_logdet, leaves(*inputs_for("cholesky_logdet", upper=True)))


def test_a_large_row_does_not_hide_an_element_above_the_diagonal(client):
    (triangle,) = leaves(torch.tensor([[1, 1, 0], [0, 1, 0], [0, 1e5, 1e5]]))
    with pytest.raises(numd.BadArgument, match="upper"):
        client.triangular_solve(triangle, [1.0, 2, 3])


def test_ambiguous_matrices_are_refused_with_a_gradient_too(client):
    b = [1.0, 2.0]
    with pytest.raises(numd.BadArgument, match="upper"):
        client.spd_solve(*leaves(torch.tensor([[4.0, 100], [2, 3]])), b)
    for factor in ([[2, 1], [0, 1.4]], [[1, 1e-9], [0, 1]], [[2e6, 1e6], [2e12, 1.4e6]]):
        with pytest.raises(numd.BadArgument, match="upper"):
            client.cholesky_solve(*leaves(torch.tensor(factor)), b)
    with pytest.raises(numd.BadArgument, match="square"):
        client.cholesky(*leaves(normal(2, 3)))
    with pytest.raises(TypeError, match="upper must be True or False"):
        client.cholesky(*leaves(symmetric()), upper="false")


@pytest.mark.parametrize("op", ["cholesky", "spd_solve"])
def test_jitter_is_a_constant_on_the_diagonal(client, op):
    a, *b = inputs_for(op, 2)
    eye = torch.eye(N, device=BACKEND)
    a[1] -= (torch.linalg.eigvalsh(a[1])[0] + 0.5) * eye
    added = torch.stack([0 * eye, 2 * eye])
    ours = gradients(partial(getattr(client, op), jitter=a.new_tensor(0.2)), a, *b)
    assert_close(ours, gradients(REFERENCES[op], a + added, *b))
    with pytest.raises(TypeError, match="no gradient for jitter"):
        getattr(client, op)(a, *b, jitter=torch.tensor(2.0, requires_grad=True))


def test_a_failed_matrix_spoils_only_a_loss_that_uses_it(client):
    (a,) = leaves(torch.stack([symmetric(), -symmetric()]))
    factor, info, jitter = client.cholesky_ex(a, jitter=1e-9)
    assert (info.tolist(), info.requires_grad, jitter.requires_grad) == ([0, 1], False, False)
    (ours,) = torch.autograd.grad(factor[info == 0].sum(), a, retain_graph=True)
    assert_close(ours, *torch.autograd.grad(torch.linalg.cholesky(a[0]).sum(), a))
    assert torch.autograd.grad(factor.sum(), a)[0][1].isnan().all()


@pytest.mark.parametrize("op", SOLVES)
@pytest.mark.parametrize(
    "dtypes",
    [(torch.float32, torch.float64), (torch.float64, torch.float16), (torch.bfloat16,) * 2],
)
def test_gradients_have_the_dtype_and_device_of_their_input(client, op, dtypes):
    matrices, b = (x.to(dtype) for x, dtype in zip(inputs_for(op), dtypes, strict=True))
    expected = gradients(REFERENCES[op], matrices.double(), b.double())
    expected = [x.to(dtype) for x, dtype in zip(expected, dtypes, strict=True)]
    for first, second in {(BACKEND, "cpu"), ("cpu", BACKEND)}:
        ours = gradients(getattr(client, op), matrices.to(first), b.to(second))
        assert_close(list(ours), [expected[0].to(first), expected[1].to(second)])


@pytest.mark.parametrize("op", SOLVES)
def test_the_other_input_can_be_of_any_kind(client, op):
    method, (matrices, b) = getattr(client, op), inputs_for(op)
    expected = gradients(REFERENCES[op], matrices, b)
    for kind in (torch.clone, torch.Tensor.tolist, partial(client.put, "other")):
        assert_close(gradients(partial(method, b=kind(b)), matrices)[0], expected[0])
        assert_close(gradients(partial(method, kind(matrices)), b)[0], expected[1])
    assert gradgradcheck(partial(method, client.put("other", matrices)), leaves(b), fast_mode=True)


def test_a_buffer_that_has_changed_gives_no_gradient(client):
    factor = matrices_for("cholesky_solve").float()
    stored, (b,) = client.put("L", factor), leaves(normal(N))

    def fails_after(change, error):
        x = client.cholesky_solve(stored, b)
        change()
        with pytest.raises(error, match="L"):
            x.sum().backward()

    fails_after(lambda: client.put("L", 2 * factor), numd.Changed)
    fails_after(lambda: client.put("L", [1]), numd.Changed)
    client.cholesky(symmetric().float(), store="L")
    run = client.define_optimizer("run", "sgd", [stored], lr=0.01)
    fails_after(lambda: run.step({stored: factor}), numd.Changed)
    run.delete()
    fails_after(lambda: client.delete("L"), numd.NotFound)
    assert b.grad is None


def test_what_autograd_cannot_watch_is_copied(client):
    factor = matrices_for("cholesky_solve")
    array, (b,) = factor.cpu().numpy().copy(), leaves(normal(N, 1))
    mappable = client.put("L", factor, mappable=True)
    results = [client.cholesky_solve(each, b) for each in (array, mappable)]
    array *= 2
    client.put("L", array)
    expected = torch.autograd.grad(torch.cholesky_solve(b, factor).sum(), b)
    for x in results:
        assert_close(torch.autograd.grad(x.sum(), b), expected)

    x = client.cholesky_solve(factor, b)
    factor *= 2
    with pytest.raises(RuntimeError, match="inplace"):
        x.sum().backward()


def test_a_gaussian_process_learns_as_with_torch(client):
    x = torch.linspace(0, 5, 30, dtype=torch.float64, device=BACKEND)
    y = torch.sin(3 * x)[:, None] + 0.1 * normal(30, 1)

    def fit(cholesky, solve, logdet):
        (logs,) = leaves(x.new_zeros(2))
        optimizer = torch.optim.Adam([logs], lr=0.1)
        for _ in range(30):
            length, noise = logs.exp()
            kernel = torch.exp(-(((x[:, None] - x) / length) ** 2))
            factor = cholesky(kernel + noise * torch.eye(30, device=BACKEND))
            optimizer.zero_grad()
            ((y * solve(factor, y)).sum() + logdet(factor)).backward()
            optimizer.step()
        return logs.detach()

    ops = ["cholesky", "cholesky_solve", "cholesky_logdet"]
    ours = fit(*(getattr(client, op) for op in ops))
    assert ours[1] < -2
    assert_close(ours, fit(*(REFERENCES[op] for op in ops)))


def test_other_modes_are_right_or_raise(client):
    a, b = inputs_for("spd_solve")

    def loss(solve):
        return lambda a: solve(a, b).square().sum()

    ours, theirs = loss(client.spd_solve), loss(REFERENCES["spd_solve"])
    assert_close(torch.func.grad(ours)(a), torch.func.grad(theirs)(a))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(ours, (a,), (a,))
    for op in (ours, lambda a: client.call("mul", a=a, b=a)):
        with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError):
            op(forward_ad.make_dual(a, a))
    for transform in (torch.func.vmap, torch.func.functionalize):
        with pytest.raises(RuntimeError):
            transform(client.cholesky)(a[None])
    assert_close(gradients(torch.compile(ours, backend="eager"), a), gradients(theirs, a))
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.func.jacrev(client.cholesky)(a)


def test_other_ops_raise_only_if_backward_reaches_them(client):
    x, adapter = leaves(normal(2, 64).float(), normal(64, 4).float())
    weight = client.call("quantize", x=torch.nn.Parameter(normal(4, 64)), format="nf4")
    assert (weight["q"].requires_grad, weight["absmax"].requires_grad) == (False, True)
    weight = {key: value.detach() for key, value in weight.items()}
    y = client.call("linear_4bit", x=x, **weight, out_features=4)["y"]
    with pytest.raises(NotImplementedError, match="linear_4bit has no backward pass"):
        (y + x @ adapter).sum().backward()
    (of_adapter,) = torch.autograd.grad((y + x @ adapter).sum(), adapter)
    assert_close(of_adapter, x.sum(0)[:, None].expand(64, 4))
    with torch.no_grad():
        assert torch.equal(client.call("linear_4bit", x=x, **weight, out_features=4)["y"], y)

    pruner = client.define_pruner("p", 64, 2, block=64, damp=1)
    pruner.add(x)
    with pytest.raises(NotImplementedError, match="solve has no backward pass"):
        pruner.solve(x[0]).sum().backward()
    with pytest.raises(RuntimeError, match="requires a gradient"):
        pruner.solve(x[0], store="x")


def test_a_buffer_cannot_cut_the_graph_unnoticed(client):
    (a,) = leaves(symmetric())
    client.put("a", a)
    client.put_many(dict(torch.nn.Linear(2, 2).named_parameters()) | {"transposed": a.T})
    stored, computed = client.buffers(), 2 * a
    cuts = [
        lambda: client.cholesky(a, store="L"),
        lambda: client.cholesky_ex(a, store="L"),
        lambda: client.call("mul", a=a, b=a, store={"y": "y"}),
        lambda: client.put("K", computed),
        lambda: client.put_many({"K": computed[0]}),
        lambda: client.get("a", out=computed),
    ]
    for cut in cuts:
        with pytest.raises(RuntimeError, match=r"requires a gradient.*no_grad"):
            cut()
    assert client.buffers() == stored
    with torch.no_grad():
        for cut in cuts:
            cut()
    assert_close(client.get("L", out=torch.empty_like(a)), torch.linalg.cholesky(a))
    with pytest.raises(RuntimeError, match="requires grad"):
        client.cholesky_logdet([a.cpu()] * 2)


def test_torch_is_not_imported_for_numpy(client):
    script = f"""
import sys, numd
print(numd.Client({client.url!r}).cholesky([[4]]), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[2.]] False\n"
