"""Every algorithm that torch.optim has, beside it for 100 steps."""

import numd
import pytest
import torch

STEPS = 100
SHAPES = {"matrix": (37, 29), "vector": (515,), "scalar": ()}
CLASSES = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}
ADAM_OPTIONS = [{"betas": (0.5, 0.9), "eps": 1e-2}, {"amsgrad": True, "betas": (0.9, 0.9)}]
OPTIONS = {
    "sgd": [
        {"momentum": 0.9},
        {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ],
    "adam": ADAM_OPTIONS,
    "adamw": ADAM_OPTIONS,
    "rmsprop": [
        {"alpha": 0.8, "eps": 1e-2},
        {"centered": True},
        {"momentum": 0.9},
        {"centered": True, "momentum": 0.5, "weight_decay": 0.1},
    ],
    "adagrad": [{"lr_decay": 0.05}, {"initial_accumulator_value": 2.0, "eps": 1e-2}],
}
COMMON_OPTIONS = [{}, {"lr": 0.02, "weight_decay": 0.2}, {"maximize": True, "weight_decay": 0.1}]


class Twins:
    """The same parameters and optimizer in numd, and in torch with float64."""

    def __init__(self, client, algorithm, groups, options):
        self.client = client
        self.random = torch.Generator().manual_seed(1)
        self.start = self.draw()
        self.params = {name: value.double() for name, value in self.start.items()}
        client.put_many(self.start)
        self.ours = client.define_optimizer("run", algorithm, groups=groups, **options)
        groups = [{**g, "params": [self.params[name] for name in g["params"]]} for g in groups]
        self.theirs = CLASSES[algorithm](groups, **options)

    def draw(self):
        return {name: torch.randn(shape, generator=self.random) for name, shape in SHAPES.items()}

    def step(self, grads, grad_scale=1, clip_norm=None, **arguments):
        result = self.ours.step(grads, grad_scale=grad_scale, clip_norm=clip_norm, **arguments)
        for name, param in self.params.items():
            param.grad = grads[name].double() / grad_scale if name in grads else None
        norm = torch.nn.utils.clip_grad_norm_(self.params.values(), clip_norm or float("inf"))
        self.theirs.step()
        assert result.grad_norm == pytest.approx(norm.item(), rel=1e-5)

    def compare(self):
        """Allows for the rounding of f32 weights, and a ten-thousandth of the distance moved."""
        for name, expected in self.params.items():
            moved = (expected - self.start[name]).abs().max().item()
            ours = self.client.get(name, out=torch.empty(SHAPES[name])).double()
            torch.testing.assert_close(ours, expected, rtol=4e-6, atol=1e-4 * moved)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(name, options) for name, own in OPTIONS.items() for options in COMMON_OPTIONS + own],
    ids=str,
)
def test_options(client, algorithm, options):
    twins = Twins(client, algorithm, [{"params": list(SHAPES)}], options)
    for _ in range(STEPS):
        twins.step(twins.draw())
    twins.compare()


@pytest.mark.parametrize("algorithm", CLASSES)
def test_groups_with_a_schedule_and_skipped_parameters(client, algorithm):
    groups = [
        {"params": ["vector", "scalar"], "weight_decay": 0, **OPTIONS[algorithm][0]},
        {"params": ["matrix"], "lr": 0.02},
    ]
    twins = Twins(client, algorithm, groups, {"lr": 0.01, "weight_decay": 0.1})
    for step in range(STEPS):
        grads = twins.draw()
        if step < 7 or step % 3 == 0:
            del grads["vector"]
        if step % 5 == 1:
            del grads["matrix"]
        twins.theirs.param_groups[0]["lr"] = lr = 0.01 * 0.98**step
        twins.step(grads, groups=[{"lr": lr}, {}])
    twins.compare()


@pytest.mark.parametrize("algorithm", CLASSES)
def test_scaled_and_clipped_gradients(client, algorithm):
    twins = Twins(client, algorithm, [{"params": list(SHAPES)}], OPTIONS[algorithm][0])
    for step in range(STEPS):
        size = 1000 * (0.2 + step % 4)  # norms of about 8, 48, 88 and 128 once unscaled
        grads = {name: grad * size for name, grad in twins.draw().items()}
        twins.step(grads, grad_scale=1000, clip_norm=60)
    twins.compare()


def test_a_handle_that_is_one_step_behind_does_not_drop_its_gradient(client):
    twins = Twins(client, "sgd", [{"params": list(SHAPES)}], {"lr": 0.1})
    twins.ours, behind = client.optimizer("run"), twins.ours
    twins.step(twins.draw())
    for _ in range(2):
        with pytest.raises(numd.StepMismatch, match="another handle") as caught:
            behind.step(twins.draw())
        assert (caught.value.step, behind.steps) == (1, 0)
    twins.compare()
