"""numd.torch.prune: what it computes, and what it leaves as it was."""

import copy
import sys

import numd.torch
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional


@pytest.fixture
def model(device):
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Dropout(), nn.Linear(24, 3)]
    return nn.Sequential(*layers).to(device)


@pytest.fixture
def batches():
    torch.manual_seed(1)
    return [(torch.randn(4, 2, 8), torch.randint(3, [4])) for _ in range(5)]


def cross_entropy(model, batch):
    device = model[0].weight.device
    return functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_is_optimal_brain_surgeon(client, model, batches):
    twin = copy.deepcopy(model).eval()
    params = [twin[0].weight, twin[4].weight]
    losses = (cross_entropy(twin, batches[i % 5]) for i in range(12))
    grads = torch.stack([flat(torch.autograd.grad(loss, params)) for loss in losses])
    fishers = [g.T @ g / 12 + 1e-3 * torch.eye(g.shape[1]) for g in grads.split(40, dim=1)]
    inverse, weights = torch.block_diag(*fishers).inverse(), flat(params)
    dropped = (weights**2 / inverse.diag()).argsort()[:48]
    expected = weights - inverse[:, dropped] @ (weights / inverse.diag())[dropped]
    expected[dropped] = 0

    masks = numd.torch.prune(model, batches, 0.5, client=client, m=12, block=40, damp=1e-3)
    assert list(masks) == ["0.weight", "4.weight"]
    assert masks["0.weight"].shape == (4, 2, 3)
    assert masks["0.weight"].device == model[0].weight.device
    assert torch.equal(flat(masks.values()).bool(), expected != 0)
    ours = flat([model[0].weight, model[4].weight])
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_leaves_the_rest_as_it_was(client, model, batches):
    model[3].eval()
    grad = model[0].weight.grad = torch.ones_like(model[0].weight)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        masks = numd.torch.prune(model, batches, 0.5, client=client, m=4, params=["4.weight"])
    assert masks["4.weight"].sum() == 36
    assert [module.training for module in model] == [True, True, True, False, True]
    assert model[0].weight.grad is grad
    assert grad.eq(1).all()
    assert model[4].weight.grad is None
    twin[4].weight = model[4].weight
    assert_same_state(model, twin)
    assert client.pruners() == client.buffers() == []


def test_rounds_are_calls_that_go_on_from_each_other(client, model, batches):
    twin, options = copy.deepcopy(model), {"client": client, "m": 5, "loss": cross_entropy}
    masks = numd.torch.prune(model, batches, 0.75, rounds=2, **options)
    halfway = numd.torch.prune(twin, batches, 0.5, **options)
    numd.torch.prune(twin, batches, 0.75, masks=halfway, **options)
    assert_same_state(model, twin)
    assert flat(masks.values()).sum() == 24
    assert (flat(masks.values()) <= flat(halfway.values())).all()


def test_takes_exactly_m_batches_a_round(client, model, batches):
    supply = iter(batches)
    numd.torch.prune(model, supply, 0.5, client=client, m=np.int64(2), rounds=2)
    assert next(supply) is batches[4]


@pytest.mark.parametrize("fault", ["run out", "nan", "interrupt"])
def test_a_failure_in_a_later_round_changes_nothing(client, model, batches, fault):
    def supply():
        yield from batches[:4]
        if fault == "nan":
            yield batches[4][0] * torch.nan, batches[4][1]
        if fault == "interrupt":
            raise KeyboardInterrupt

    twin = copy.deepcopy(model)
    raised, words = {
        "run out": (ValueError, "ran out after 4 of the 6"),
        "nan": (numd.NonFiniteGradient, "not finite"),
        "interrupt": (KeyboardInterrupt, None),
    }[fault]
    with pytest.raises(raised, match=words):
        numd.torch.prune(model, supply(), 0.5, client=client, m=3, rounds=2)
    assert_same_state(model, twin)
    assert model.training
    assert client.pruners() == client.buffers() == []


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sparsity": 50}, "from 0 to 1"),
        ({"rounds": 0}, "rounds"),
        ({"params": ["nothing"]}, "'nothing'"),
        ({"params": []}, "no weights"),
        ({"masks": {"0.weight": torch.ones(2)}}, "fits none"),
        ({"batches": []}, "ran out after 0"),
        ({"batches": ["text"]}, "pass loss="),
        ({"loss": lambda model, batch: 1.0}, "one element"),
        ({"damp": 0}, "damp"),
    ],
)
def test_refusals(client, model, batches, given, words):
    with pytest.raises((ValueError, TypeError), match=words):
        numd.torch.prune(model, **{"batches": batches, "sparsity": 0.5, **given}, client=client)


def test_a_killed_process_leaves_a_pruner_that_expires(client, model, batches):
    def supply():
        yield batches[0]
        assert [each.describe()["ttl"] for each in client.pruners()] == [600]
        yield batches[1]

    numd.torch.prune(model, supply(), 0.5, client=client, m=2)


@pytest.mark.parametrize(("layer", "classes"), [(nn.Linear, 2), (nn.Conv1d, 1)])
def test_the_classes_are_the_dimension_that_the_labels_lack(client, device, layer, classes):
    def loss(model, batch):
        return functional.cross_entropy(model(batch[0]).movedim(classes, 1), batch[1])

    def batches(length):
        inputs = torch.randn(2, length, 4).movedim(2, classes).to(device)
        return [(inputs, torch.randint(3, [2, length]).to(device))]

    model, given = layer(4, 3, 1).to(device), batches(5)
    twin = copy.deepcopy(model)
    numd.torch.prune(model, given, 0.5, client=client, m=1)
    numd.torch.prune(twin, given, 0.5, client=client, m=1, loss=loss)
    torch.testing.assert_close(model.weight, twin.weight)
    with pytest.raises(TypeError, match="which dimension"):
        numd.torch.prune(model, batches(3), 0.5, client=client, m=1)


def test_a_recurrent_layer_has_a_backward_pass_and_no_dropout(client, device):
    model, inputs = nn.GRU(2, 3, 2, dropout=0.5).to(device).eval(), torch.ones(4, 2, device=device)
    expected = model(inputs)[0].sum().item()

    def loss(model, batch):
        value = model(batch)[0].sum()
        assert model.training
        assert value.item() == pytest.approx(expected, rel=1e-3)
        return value

    numd.torch.prune(model, [inputs], 0.5, client=client, m=2, loss=loss)
    assert (model.training, model.dropout) == (False, 0.5)


def test_under_a_numd_optimizer(client, model, batches, options):
    optimizer = numd.torch.SGD(model.parameters(), lr=0, **options)
    place = model[4].weight.data_ptr()
    masks = numd.torch.prune(model, batches, 0.5, client=client, m=4)
    pruned = model[4].weight.detach().clone()
    cross_entropy(model, batches[0]).backward()
    optimizer.step()
    assert model[4].weight.data_ptr() == place
    assert torch.equal(model[4].weight, pruned)
    assert torch.equal(pruned != 0, masks["4.weight"])
    assert client.get("torch/run/4").tolist() == pruned.tolist()


def test_hugging_face_model_from_a_data_loader(client, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, n_positions=8, vocab_size=32)
    model = transformers.GPT2LMHeadModel(config).to(device, torch.bfloat16)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, [6, 8])]
    loader = torch.utils.data.DataLoader(rows, batch_size=2)
    masks = numd.torch.prune(model, loader, 0.25, client=client, m=8, grad_topk=16)
    assert len(masks) == 4  # neither the embeddings nor the head that is tied to them
    assert flat(masks.values()).mean() == 0.75
    for name, mask in masks.items():
        assert torch.equal(model.get_parameter(name) != 0, mask)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_at_a_terminal(client, model, batches, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("COLUMNS", "80")
    numd.torch.prune(model, batches, 0.5, client=client, m=2, rounds=2)
    shown = capsys.readouterr().err
    assert bool(shown) == ("100%" in shown) == ("round 2 of 2" in shown) == terminal
