"""MicroAdam, MFAC and SparseMFAC as torch optimizers."""

import inspect

import numd
import numd.torch
import pytest
import torch
from twins import Trainer, assert_same, checkpoint, load, loss_of, make_model
from window_rules import RULES, SMALL, change_error

KINDS = {
    "microadam": numd.torch.MicroAdam,
    "mfac": numd.torch.MFAC,
    "sparse_mfac": numd.torch.SparseMFAC,
}
all_three = pytest.mark.parametrize("algorithm", KINDS)
both_mfacs = pytest.mark.parametrize("algorithm", ["mfac", "sparse_mfac"])


def by_layer(model):
    return [{"params": model[0].named_parameters("0")}, {"params": model[2].named_parameters("2")}]


def first_layer(model):
    return by_layer(model)[:1]


def trainer_of(algorithm, model, options, params=by_layer, **more):
    return Trainer(
        model, KINDS[algorithm](params(model), **{**SMALL[algorithm], **options, **more})
    )


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


class Follower:
    """Steps NumPy's rule beside each window of a trainer, on the same gradients."""

    def __init__(self, algorithm, trainer):
        self.algorithm, self.trainer, self.rules = algorithm, trainer, {}

    def windows(self):
        for group in self.trainer.optimizer.param_groups:
            stepped = [param for param in group["params"] if param.grad is not None]
            for params in [[p] for p in stepped] if self.algorithm == "microadam" else [stepped]:
                if params:
                    yield params, {key: group[key] for key in self.trainer.optimizer.defaults}

    def step(self):
        for params, hyper in self.windows():
            if params[0] not in self.rules:
                rule = RULES[self.algorithm](flat(params).numpy(), **SMALL[self.algorithm])
                self.rules[params[0]] = rule, params, flat(params)
            self.rules[params[0]][0].step(flat(param.grad for param in params).numpy(), **hyper)
        self.trainer.optimizer.step()
        for rule, params, start in self.rules.values():
            assert change_error(flat(params), rule.weights, start) < 1e-4

    def train(self, batches):
        for batch in batches:
            self.trainer.model.zero_grad()
            self.trainer.backward(batch)
            self.step()
        return self


@all_three
def test_defaults_are_the_daemons(client, device, algorithm):
    required = {"lr": 0.5} if algorithm == "microadam" else {}
    optimizer = KINDS[algorithm](
        [torch.zeros(3, device=device)], client=client, name="a", **required
    )
    client.put("w", torch.zeros(3))
    plain = client.define_optimizer("b", algorithm, params=["w"], **required).describe()
    described = client.optimizer(optimizer.name).describe()
    ours = described | described["groups"][0]
    for key in {"master", *inspect.signature(KINDS[algorithm]).parameters} - {"params", "options"}:
        assert ours[key] == plain[key], key


@all_three
def test_groups_and_a_schedule(options, device, algorithm):
    own = {"alpha": 0.25, "betas": (0.5, 0.9)} if algorithm == "microadam" else {"damp": 0.5}
    trainer = trainer_of(
        algorithm,
        make_model(device),
        options,
        lambda model: [*first_layer(model), by_layer(model)[1] | own | {"weight_decay": 0.5}],
    )
    assert trainer.optimizer.transport == options["transport"]
    schedule = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.7)
    follower = Follower(algorithm, trainer)
    for batch in range(5):
        follower.train([batch])
        schedule.step()
    assert trainer.optimizer.steps == 5


@all_three
def test_grad_scaler(options, device, algorithm):
    expected = trainer_of(algorithm, make_model(device), options, name="plain").train([0, 2, 3])
    trainer, scaler = trainer_of(algorithm, make_model(device), options), torch.GradScaler(device)
    for batch in range(4):
        trainer.optimizer.zero_grad()
        scaler.scale(loss_of(trainer.model, batch) * (torch.inf if batch == 1 else 1)).backward()
        scaler.step(trainer.optimizer)
        scaler.update()
    assert trainer.optimizer.steps == 3
    assert_same(trainer.weights, expected.weights)


@all_three
def test_a_rerun_carries_on(options, device, algorithm):
    whole = trainer_of(algorithm, make_model(device), options, name="whole").train(range(7))
    trainer_of(algorithm, make_model(device), options).train(range(4))
    with pytest.raises(numd.Conflict, match="m=3, not 4"):
        trainer_of(algorithm, make_model(device), options, m=4, resume=True)
    rerun = trainer_of(algorithm, make_model(device, seed=1), options, resume=True)
    assert_same(rerun.train(range(rerun.optimizer.steps, 7)).weights, whole.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        *((algorithm, {}) for algorithm in KINDS),
        ("microadam", dict(master=True, alpha=0.5)),
        ("sparse_mfac", dict(master=True, state_dtype=torch.bfloat16, paged=True)),
    ],
)
def test_resumes_bit_for_bit(options, device, algorithm, more, dtype):
    first = trainer_of(algorithm, make_model(device).to(dtype), options, **more)
    start, middle = checkpoint(first), checkpoint(first.train(range(4)))
    expected = first.train(range(4, 8)).weights
    second = trainer_of(algorithm, make_model(device, 1).to(dtype), options, name="b", lr=5, **more)
    assert load(second, middle).optimizer.steps == 4
    assert_same(second.train(range(4, 8)).weights, expected)
    assert_same(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    assert load(second, start).optimizer.steps == 0
    assert_same(second.train(range(8)).weights, expected)


@all_three
def test_unfit_state_changes_nothing(options, device, algorithm):
    trainer = trainer_of(algorithm, make_model(device), options)
    follower = Follower(algorithm, trainer).train(range(2))
    other = trainer_of(algorithm, make_model(device), options, name="other", m=2).train([0])
    with pytest.raises(ValueError, match="m=2, not 3"):
        trainer.optimizer.load_state_dict(other.optimizer.state_dict())
    adam = Trainer(model := make_model(device), torch.optim.AdamW(by_layer(model))).train([0])
    with pytest.raises(ValueError, match="exp_avg"):
        trainer.optimizer.load_state_dict(adam.optimizer.state_dict())
    saved = trainer.optimizer.state_dict()
    del saved["state"][2]["window"]
    with pytest.raises(ValueError, match=r"lacks.*window"):
        trainer.optimizer.load_state_dict(saved)
    follower.train([2])


@all_three
def test_an_added_group_starts_an_empty_window(options, device, algorithm):
    trainer = trainer_of(algorithm, make_model(device), options, first_layer)
    follower = Follower(algorithm, trainer).train(range(2))
    trainer.optimizer.add_param_group(by_layer(trainer.model)[1])
    follower.train(range(2, 7))
    assert len(follower.rules) == (4 if algorithm == "microadam" else 2)

    rerun = trainer_of(algorithm, make_model(device, seed=1), options, first_layer, resume=True)
    rerun.optimizer.add_param_group(by_layer(rerun.model)[1])
    assert_same(rerun.weights, trainer.weights)
    assert rerun.train([7]).optimizer.steps == 8


@all_three
def test_a_group_thaws_ahead_of_another(options, device, algorithm):
    model = make_model(device)
    model[0].requires_grad_(False)
    trainer = trainer_of(algorithm, model, options)
    follower = Follower(algorithm, trainer).train(range(4))
    other = load(
        trainer_of(algorithm, make_model(device, 1), options, name="b"), checkpoint(trainer)
    )
    model.requires_grad_(True)
    follower.train(range(4, 8))
    assert_same(other.train(range(4, 8)).weights, trainer.weights)


def test_microadam_skips_a_parameter_without_a_gradient(options, device):
    model = make_model(device)
    model[0].weight.requires_grad_(False)
    follower = Follower("microadam", trainer_of("microadam", model, options)).train(range(2))
    model[0].weight.requires_grad_(True)
    model[2].bias.requires_grad_(False)
    follower.train(range(2, 5))
    state = follower.trainer.optimizer.state_dict()["state"]
    assert [state[key]["step"] for key in range(4)] == [3, 5, 5, 2]


@both_mfacs
def test_mfac_needs_every_gradient(options, device, algorithm):
    trainer = trainer_of(algorithm, make_model(device), options)
    follower = Follower(algorithm, trainer).train(range(2))
    trainer.model[2].bias.grad = None
    with pytest.raises(RuntimeError, match=r"2\.bias has no gradient"):
        trainer.optimizer.step()
    trainer.model[2].bias.grad = torch.zeros_like(trainer.model[2].bias)
    follower.step()


@both_mfacs
def test_a_window_admits_no_parameter_once_begun(options, device, algorithm):
    model = make_model(device)
    model[0].weight.requires_grad_(False)
    trainer = trainer_of(algorithm, model, options)
    follower = Follower(algorithm, trainer).train(range(2))
    unfrozen = trainer_of(algorithm, make_model(device), options, name="other")
    with pytest.raises(ValueError, match=r"does not cover .*0\.weight"):
        load(unfrozen, checkpoint(trainer))
    model[0].weight.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"0\.weight was frozen"):
        trainer.train([2])
    model[0].weight.requires_grad_(False)
    follower.train([2])


@both_mfacs
def test_thawing_before_the_first_step_keeps_the_order(options, device, algorithm):
    model = make_model(device)
    model[0].weight.requires_grad_(False)
    trainer = trainer_of(algorithm, model, options)
    model.requires_grad_(True)
    Follower(algorithm, trainer).train(range(2))
    rerun = trainer_of(algorithm, make_model(device), options, resume=True)
    assert rerun.train([2]).optimizer.steps == 3


@pytest.mark.parametrize("regroup", [torch.nn.Module.named_parameters, lambda m: by_layer(m)[::-1]])
def test_a_rerun_cannot_regroup_a_window(options, device, regroup):
    first = trainer_of("mfac", make_model(device), options).train(range(2))
    model = make_model(device, seed=1)
    before = flat(model.parameters())
    with pytest.raises(numd.Conflict, match="other groups"):
        trainer_of("mfac", model, options, regroup, resume=True)
    assert_same(flat(model.parameters()), before)
    assert first.train([2]).optimizer.steps == 3


def test_a_step_that_cannot_be_factored_can_be_repeated(options, device):
    param = torch.zeros(4, device=device)
    param.grad = torch.ones_like(param)
    optimizer = numd.torch.MFAC([param], lr=1, damp=1e-30, m=2, **options)
    optimizer.step()
    with pytest.raises(numd.NotPositiveDefinite, match="damp"):
        optimizer.step()
    assert (optimizer.steps, param.tolist()) == (1, [-0.5] * 4)
    optimizer.param_groups[0]["damp"] = 4
    optimizer.step()
    assert param.tolist() == pytest.approx([-0.5 - 1 / 8] * 4)


@pytest.mark.parametrize(
    ("group", "more", "error", "words"),
    [
        ({}, dict(m=0), ValueError, "m: 0"),
        ({}, dict(damp=0), ValueError, "damp"),
        ({}, dict(topk_block=65537), ValueError, "topk_block"),
        ({}, dict(state_dtype=torch.float16), ValueError, "state_dtype"),
        ({}, dict(state="blockwise8"), TypeError, "'state'"),
        ({}, dict(skip_zeros=True), TypeError, "skip_zeros"),
        (dict(density=0.5), {}, ValueError, "density is an option of the whole"),
        (dict(maximize=True), {}, ValueError, "no maximize"),
    ],
)
def test_bad_arguments_leave_the_run(client, device, group, more, error, words):
    options = dict(client=client, name="run", resume=False)
    first = trainer_of("sparse_mfac", make_model(device), options).train([0])
    with pytest.raises(error, match=words):
        groups = [each | group for each in by_layer(make_model(device))]
        numd.torch.SparseMFAC(groups, **options, **more)
    assert first.train([1]).optimizer.steps == 2
