"""What a rerun gets back. A life here is a fresh set of objects in the test's own process."""

import copy
import gc
import json

import numd
import numd.torch
import pytest
import torch
from run_scripts import Holder, Script, bits, listed_runs, seed_all, small_model, stored
from torch import nn
from torch.optim import lr_scheduler, swa_utils

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|Sparse invariant)")


def assert_resumes(make, total=9, stops=(2, 5)):
    """The lives that stop at those iterations, and one more, end as a script without a Run."""
    expected = make().train(total).bits
    for stop in stops:
        make().open().train(total, stop)
    last = make().open()
    assert last.run.step == stops[-1] // 2 * 2
    assert last.train(total).bits == expected
    return last


def half(model):
    model.bfloat16()


SETUPS = {
    "mapped": {},
    "sent": {"transport": "send"},
    "8-bit": {"state": "blockwise8", "min_8bit_size": 0},
    "paged": {"paged": True},
    "master": {"prepare": half},
    "master, sent": {"prepare": half, "transport": "send"},
    "window": {"kind": numd.torch.MFAC, "m": 4},
    "torch's": {"kind": torch.optim.AdamW},
    "torch's, with wider state": {"kind": torch.optim.NAdam, "prepare": half},
    "tensor lr": {"kind": torch.optim.SGD, "momentum": 0.9, "lr": torch.tensor(0.01)},
    "milestones": {"schedule": lambda each: lr_scheduler.MultiStepLR(each, [3, 6])},
    "one cycle": {"schedule": lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=10)},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_rerun_ends_with_the_same_bits(script, setup):
    assert_resumes(lambda: script(**copy.deepcopy(SETUPS[setup])))


def test_a_resumed_run_says_so_and_a_finished_one_does_nothing(script, capsys):
    first = script().open()
    assert first.run.step == 0 and first.run.checkpoints == []
    assert first.train(5).run.step == 5 and first.run.checkpoints == [4, 5]
    assert not capsys.readouterr().err
    before = stored(first.client)
    second = script(seed=1).open(resume=True)
    assert capsys.readouterr().err == "numd: run 'run' resumes at step 5, where it had finished\n"
    assert list(second.run.steps(5)) == [] and second.bits == first.bits
    assert stored(first.client) == before
    assert second.train(8).bits == script().train(8).bits


def test_an_iteration_that_raises_is_not_saved(script):
    first = script().open(every=1)
    with pytest.raises(KeyboardInterrupt):
        for step in first.run.steps(9):
            first.iterate(step)
            if step == 3:
                raise KeyboardInterrupt
    assert first.run.step == 3 and first.run.checkpoints[-1] == 3
    assert not first.client.buffers("runs/")


def test_a_loop_of_ones_own(script):
    first = script().open()
    for step in range(3):
        first.iterate(step)
    first.run.checkpoint(3)
    first.iterate(3)
    second = script().open()
    assert second.run.step == first.run.step == 3
    second.iterate(3)
    assert second.bits == first.bits
    for step in second.run.steps(9):
        with pytest.raises(ValueError, match=r"call checkpoint\(4\)"):
            second.run.checkpoint(step)
        second.run.checkpoint(step + 1)
        break
    assert second.run.checkpoints[-1] == second.run.step == 4


@pytest.mark.parametrize("stop", [2, 4, 6])
def test_draws_around_the_loops_change_nothing(script, stop):
    def life(stop=None, **options):
        each = script().open(**options)
        torch.rand(1, device=each.device)
        each.train(4, stop)
        if each.run.step >= 4:
            torch.rand(1, device=each.device)
            each.train(9, stop)
        return each.bits

    expected = life()
    life(stop, resume=False)
    assert life(resume=True) == expected


class Accumulating(Script):
    def iterate(self, step):
        self.backward()
        if step % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=step < 3)


@pytest.mark.parametrize("transport", ["map", "send"])
def test_gradients_accumulate_across_lives(client, device, transport):
    assert_resumes(lambda: Accumulating(client, device, transport=transport), 12, (2, 4, 7, 8))


def test_a_gradient_that_the_checkpoint_lacks_is_removed(script):
    script().open().train(9, stop=2)
    second = script()
    second.backward()
    assert all(param.grad is None for param in second.open().model.parameters())


class Thawing(Script):
    """It trains the head alone, then adds a group, thaws a member, and freezes BatchNorm."""

    def __init__(self, *arguments, **options):
        def prepare(model):
            model[:2].requires_grad_(False)

        def params(model):
            return [pair for pair in model.named_parameters() if not pair[0].startswith("0.")]

        super().__init__(*arguments, prepare=prepare, params=params, schedule=None, **options)

    def iterate(self, step):
        if step == 2:
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].named_parameters(), "lr": 0.1})
        if step == 3:
            self.model[1].requires_grad_(True).eval()
            self.optimizer.clip_norm = 0.1
        if step == 5:
            self.model[0].requires_grad_(False)
        super().iterate(step)


@pytest.mark.parametrize(
    "options", [{}, {"transport": "send"}, {"kind": torch.optim.Adam}], ids=["map", "send", "torch"]
)
def test_what_training_thaws_adds_and_switches_comes_back(client, device, options):
    last = assert_resumes(lambda: Thawing(client, device, **options), 11, (2, 4, 6, 8))
    assert not last.model[1].training and not last.model[0].weight.requires_grad


def test_frozen_weights_are_left_out_until_they_change(script, client):
    def make():
        return script(prepare=lambda model: model[0].requires_grad_(False))

    first = make().open()
    first.run.checkpoint(1)
    assert json.loads(stored(client)["metadata"]["omitted"]) == ["model/0.weight", "model/0.bias"]
    assert "model/0.weight" not in stored(client)["tensors"]
    first.model[0].bias.data[3] += 1
    first.run.checkpoint(2)
    assert json.loads(stored(client)["metadata"]["omitted"]) == ["model/0.weight"]
    # In a notebook the weight looks untouched to the next Run, but no script could make it.
    first.open().run.checkpoint(3)
    assert make().open().bits == first.bits


class Odd(nn.Module):
    """Tied and strided weights, buffers that grow or appear, extra state, and a complex buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.strided = nn.Parameter(torch.randn(4, 4).T)
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("cache", None)
        self.register_buffer("phase", torch.ones(2, dtype=torch.complex64))
        self.extra = {"calls": torch.zeros(())}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def forward(self, x):
        self.history = torch.cat([self.history, x.mean()[None]])
        self.cache = x.sum(0) if self.cache is None else self.cache
        self.phase *= 1j
        self.extra["calls"] += 1
        return self.second(self.first(x + self.cache)) @ self.strided


@pytest.mark.parametrize("transport", ["map", "send"])
def test_odd_modules(script, client, transport):
    last = assert_resumes(lambda: script(build=Odd, transport=transport))
    assert last.model.second.weight is last.model.first.weight
    aliases = json.loads(stored(client)["metadata"]["aliases"])
    assert aliases == {"model/second.weight": "model/first.weight"}


def test_a_parameter_outside_any_module_and_sparse_gradients(client, device):
    def life(stop=None, **options):
        seed_all(0)
        table = nn.Embedding(9, 2, sparse=True).to(device)
        scale = nn.Parameter(torch.ones(2, device=device))
        optimizers = (
            torch.optim.SparseAdam(table.parameters()),
            numd.torch.SGD([scale], client=client),
        )
        parts = {"table": table, "sparse": optimizers[0], "dense": optimizers[1]}
        for step in numd.torch.Run("run", parts, every=1, **options).steps(6):
            (table(torch.randperm(9, device=device)[:3]) * scale).square().sum().backward()
            for optimizer in optimizers if step % 2 else ():
                optimizer.step()
                optimizer.zero_grad()
            if step == stop:
                break
        return bits([table.weight, scale])

    expected = life()
    life(3, resume=False)
    assert life() == expected


def test_wrappers_are_no_difference(script):
    def compiled(each):
        each.model[0] = torch.compile(each.model[0], backend="eager")
        each.parts["model"] = torch.compile(each.model, backend="eager")
        return each

    first = script().open().train(2)
    second = compiled(script(seed=1)).open(resume=True)
    assert bits([*second.model.parameters()]) == bits([*first.model.parameters()])
    second.run.checkpoint(3)
    assert script(seed=2).open().bits == first.bits


def test_an_averaged_model(script):
    def make():
        each = script()
        each.parts["average"] = average = swa_utils.AveragedModel(each.model)
        each.optimizer.register_step_post_hook(lambda *_: average.update_parameters(each.model))
        return each

    assert_resumes(make)


@pytest.mark.parametrize("kind", [numd.torch.AdamW, torch.optim.AdamW])
def test_writes_right_after_an_iteration_tear_nothing(script, kind):
    def build():
        return nn.Sequential(small_model(), nn.Linear(4, 100_000), nn.Linear(100_000, 4))

    first = script(build=build, kind=kind).open()
    first.iterate(0)
    expected = first.bits
    first.run.checkpoint(1)
    for param in first.model.parameters():
        param.data.mul_(0.5)
    first.iterate(1)
    assert script(build=build, kind=kind).open().bits == expected


def test_a_part_owns_the_tensors_that_it_is_given(client, device):
    def make():
        holder = Holder({"sum": torch.zeros(300, device=device)})
        return holder, numd.torch.Run("run", {"holder": holder}, client=client)

    holder, run = make()
    holder.state["sum"] += 1
    run.checkpoint(1)
    holder, run = make()
    assert holder.state["sum"].device.type == device
    kept, holder.state["sum"] = holder.state["sum"], torch.full((300,), 2.0, device=device)
    run.checkpoint(2)
    assert kept.tolist() == [1] * 300


def on_the_cpu(report, url, client):
    for _ in range(2):
        parts = {"model": small_model()}
        numd.torch.Run("run", parts, client=numd.Client(url, client=client)).checkpoint(1)
    return torch.cuda.is_initialized()


def test_a_script_on_the_cpu_does_not_start_cuda(processes, client):
    assert processes.start(on_the_cpu, url=client.url, client=client.name).result() is False


def test_a_notebook_makes_the_run_again_with_the_same_objects(script):
    each = script().open().train(9, stop=4)
    older = each.run
    each.open()
    assert each.run.step == 4
    with pytest.raises(numd.Changed, match="a newer Run"):
        next(older.steps(9))
    with pytest.raises(numd.Changed):
        older.discard()
    del older
    each.train(9, stop=7)
    assert script().open().train(9).bits == script().train(9).bits


def test_discard_and_collection_free_the_name(script, client):
    each = script().open().train(3)
    each.run.discard()
    each.run.discard()
    assert each.run.checkpoints == []
    assert [run["kind"] for run in listed_runs(client)] == ["optimizer"]
    with pytest.raises(numd.Changed, match="discarded"):
        each.run.checkpoint(4)
    each.iterate(3)
    each.open().train(1)
    gc.disable()
    try:
        each.run = None
        assert [run["owner"] for run in listed_runs(client) if run["kind"] == "run"] == [None]
    finally:
        gc.enable()


def test_a_model_is_exported_under_its_own_keys(script, numctl, tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    each = script(build=lambda: nn.Sequential(small_model(), tied := nn.Linear(4, 4), tied))
    each.parts["model"] = torch.compile(each.model, backend="eager")
    each.open("lr0.001").train(3)
    numctl("run", "export", "lr0.001", tmp_path / "model.safetensors", "--part", "model")
    assert bits(load_file(tmp_path / "model.safetensors")) == bits(each.model.state_dict())


def test_the_client_is_the_optimizers_or_the_default(script, daemon, client, monkeypatch):
    assert script().open(client=None).run.client is client
    with pytest.raises(ValueError, match="give them the same one"):
        script().open(client=daemon.client())
    monkeypatch.setenv("NUMD_URL", daemon.url)
    monkeypatch.setenv("NUMD_CLIENT", client.name)
    numd.torch.Run("alone", {}).checkpoint(1)
    assert stored(client, "alone")["step"] == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "a/b"}, "cannot name a run"),
        ({"name": "a b"}, "letters"),
        ({"parts": nn.ReLU()}, "must be a dict"),
        ({"parts": {"a/b": nn.ReLU()}}, "cannot name a part"),
        ({"parts": {"count": 3}}, "'count' is a int, which lacks state_dict"),
        ({"parts": {"log": Holder({"file": print})}}, "'log': 'file' is a builtins"),
        ({"parts": {"model": nn.LazyLinear(2)}}, "run the model once"),
        ({"config": {"seed": object()}}, "config must be a JSON value"),
        ({"every": 0}, "every must be 1 or more"),
        ({"every": 2.5}, "whole number"),
        ({"resume": 100}, "see from_step"),
        ({"resume": False, "from_step": 1}, "would discard"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_made(client, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        numd.torch.Run(**{"name": "run", "parts": {}, "client": client, **arguments})
    assert listed_runs(client) == []
