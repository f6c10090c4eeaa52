"""8-bit state beside torch.optim's, where one gradient dwarfs the rest of its block."""

import numpy as np
import pytest
import safetensors.torch
import torch
from blockwise_rules import DYNAMIC
from numpy.testing import assert_allclose

pytestmark = pytest.mark.parametrize("state", ["blockwise8", "static8"])

SIZE = 4096
CELLS = [10.0 ** (d - 7) * (0.1 + 0.9 * (np.arange(2**d) + 0.5) / 2**d) for d in range(1, 8)]
UNSIGNED = np.concatenate([[0], *CELLS, [1]])
TORCH = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop, "adagrad": torch.optim.Adagrad}


class Twins:
    """numd's optimizer and torch's in float64, which take the same gradients."""

    def __init__(self, client, algorithm, state):
        self.client = client
        self.ours = client.define_optimizer(
            "run", algorithm, [client.zeros("p", SIZE, "f32")], lr=0.01, state=state
        )
        self.param = torch.zeros(SIZE, dtype=torch.float64)
        self.theirs = TORCH[algorithm]([self.param], lr=0.01)

    def run(self, grad, steps=1):
        """How far each weight moved, as a multiple of how far torch's did."""
        ours, theirs = self.client.get("p").astype("f8"), self.param.numpy().copy()
        self.client.put("p.grad", grad)
        self.param.grad = torch.from_numpy(grad).double()
        for _ in range(steps):
            self.ours.step()
            self.theirs.step()
        with np.errstate(divide="ignore"):  # A spike can stop its own weight.
            return (self.client.get("p") - ours) / (self.param.numpy() - theirs)


def gradient(first, rest):
    return np.float32([first] + [rest] * (SIZE - 1))


@pytest.mark.parametrize(("algorithm", "end"), [("rmsprop", -3.17), ("adagrad", -0.269)])
def test_small_gradients_beside_a_large_one(client, state, algorithm, end):
    twins = Twins(client, algorithm, state)
    for _ in range(200):
        ratios = twins.run(gradient(1, 3e-4))
        assert ratios.min() > 0.5 and ratios.max() < 2
    assert_allclose(client.get("p"), end, rtol=0.15)


@pytest.mark.parametrize(
    ("algorithm", "spike", "before"),
    [("adam", 1e21, 0), ("rmsprop", 1e21, 20), ("adam", 1e12, 20), ("adagrad", 1e6, 0)],
)
def test_a_spike_does_not_hold_its_block(client, state, algorithm, spike, before):
    twins, usual = Twins(client, algorithm, state), gradient(-0.01, -0.01)
    if before:
        twins.run(usual, before)
    twins.run(gradient(spike, -0.01))
    assert_allclose(twins.run(usual, 200)[1:], 1, atol=0.25)


def decoded(codes, scale, is_square):
    """One block, as docs/guide/optimizers.md describes it."""
    if scale >= 0:
        return (UNSIGNED if is_square else DYNAMIC)[codes] * scale
    e = np.floor(np.log2(-scale))
    rank = codes.astype(int) - (0 if is_square else 127)
    octave, fraction = np.divmod(np.abs(rank) / 2 ** (8 * (-scale / 2**e - 1)), 1)
    return np.sign(rank) * 2**e * np.where(octave > 0, 2 ** (octave - 1) * (1 + fraction), fraction)


def test_a_state_file_means_what_the_manual_says_and_resumes(client, state):
    twins = Twins(client, "adam", state)
    grad = np.random.default_rng(0).uniform(1, 2, SIZE).astype("f4")
    grad[1:200:2] *= -1e-4
    twins.run(grad, 12)
    file = twins.ours.export_state(params=True)
    saved = safetensors.torch.load(file)
    for slot in ("exp_avg", "exp_avg_sq"):
        scales = saved[f"p:{slot}.absmax"].double().numpy()
        assert scales[0] < 0 and (scales[1:] > 0).all()
        blocks = zip(saved[f"p:{slot}"].numpy().reshape(len(scales), -1), scales, strict=True)
        values = np.concatenate([decoded(*block, slot == "exp_avg_sq") for block in blocks])
        assert_allclose(values, twins.theirs.state[twins.param][slot], rtol=0.5, equal_nan=False)

    twins.run(grad, 5)
    unbroken = twins.ours.export_state(params=True)
    twins.ours = client.import_optimizer("run", file)
    twins.run(grad, 5)
    assert twins.ours.export_state(params=True) == unbroken
