"""A rerun takes up what DDP remembers between passes, such as the layout of its buckets."""

from contextlib import nullcontext

import numd
import numd.torch
import pytest
import torch
from run_scripts import join_team, seed_all, state_bits
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel


def reduce_at_once(_, bucket):
    """Left to overlap with the backward pass, gloo's sparse all-reduce can corrupt torch's heap."""
    mean, future = bucket.buffer() / distributed.get_world_size(), torch.futures.Future()
    distributed.all_reduce(mean)
    future.set_result(mean)
    return future


STEPS = 15
BRANCHING = {"branching": True, "period": 3, "find_unused_parameters": True}
STYLES = {
    "plain": {},
    "late stop": {"stops": [12]},
    "wrapper is the part": {"listed": True},
    "wrapped after the Run": {"late": True},
    "in a loop of one's own": {"late": True, "own_loop": True},
    "compiled": {"late": True, "compiled": True, "bucket_cap_mb": 25, "stops": [3]},
    "accumulating": {"period": 2},
    "views": {"period": 2, "gradient_as_bucket_view": True},
    "views that last": {"gradient_as_bucket_view": True, "set_to_none": False},
    "unused views": {
        "gradient_as_bucket_view": True,
        "set_to_none": False,
        "find_unused_parameters": True,
    },
    "second run": {"first_run": 2, "stops": [2, 4]},
    "sparse": {"sparse": True, "hook": reduce_at_once},
    "hook": {"hook": fp16_compress_hook},
    "static": {"static_graph": True, "stops": [2]},
    "static, left early": {"static_graph": True, "stops": [STEPS], "leave": 1},
    "branches": {**BRANCHING, "stops": [1, 5, 6]},
    "branches, wrapped late": {**BRANCHING, "late": True},
    "branches with views": {**BRANCHING, "gradient_as_bucket_view": True, "set_to_none": False},
    "buffers": {"period": 2, "drifting": True},
    "buffers, wrapped late": {"period": 2, "drifting": True, "late": True},
    "buffers in a loop of one's own": {
        "period": 2,
        "drifting": True,
        "late": True,
        "own_loop": True,
    },
    "buffers of a part": {"period": 2, "drifting": True, "listed": True},
}
OF_TWO_RANKS = [style for style in STYLES if style.startswith(("branches", "buffers"))]


class Crossed(nn.Module):
    """Its gradients come neither in the order of its parameters nor in the reverse."""

    def __init__(self, sparse, branching, drifting):
        super().__init__()
        self.branching = branching
        self.register_buffer("mean", torch.zeros(24) if drifting else None)
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(4))
        self.rows = nn.Embedding(9, 24, sparse=sparse)
        self.scale = nn.Parameter(torch.ones(24, dtype=torch.float64))

    def forward(self, x, step):
        if self.mean is not None:
            x = x - self.mean.lerp_(x.mean(0), 0.5)
        x = x + self.rows(x.argmax(1) % 9)
        for i in [step % 4] if self.branching else [2, 0, 3, 1]:
            x = self.layers[i](x).tanh()
        return x * self.scale


def life(
    rank, device, client, name, total, is_first, *, listed=False, late=False, period=1, **options
):
    """Without a name it has no Run. The other options are DDP's."""
    hook, set_to_none = options.pop("hook", None), options.pop("set_to_none", True)
    traits = [options.pop(trait, False) for trait in ("sparse", "branching", "drifting")]
    first_run, leave = options.pop("first_run", 0), options.pop("leave", None)
    own_loop, compiled = options.pop("own_loop", False), options.pop("compiled", False)

    def wrap():
        ddp = DistributedDataParallel(model, **{"bucket_cap_mb": 0.004, **options})
        if hook:
            ddp.register_comm_hook(None, hook)
        return torch.compile(ddp, backend="eager") if compiled else ddp

    seed_all(0)
    model = Crossed(*traits).to(device)
    for param in model.layers.parameters():
        param.register_hook(lambda grad: grad.clamp(-1, 1))
    seed_all(rank)
    ddp = None if late else wrap()
    ours = numd.torch.AdamW(model.layers[:2].parameters(), client=client)
    theirs = torch.optim.SGD([model.scale, model.rows.weight, *model.layers[2:].parameters()], 0.1)
    parts = {"model": ddp if listed else model, "ours": ours, "theirs": theirs}

    def own_steps(run, total):
        yield from range(run.step, total)
        run.checkpoint(total)

    def train(name, total):
        nonlocal ddp
        run = name and numd.torch.Run(name, parts, resume=True, every=leave and 1)
        if run and own_loop:
            run.checkpoint(run.step)
        ddp = ddp or wrap()
        steps = own_steps if own_loop else numd.torch.Run.steps
        for step in steps(run, total) if run else range(total):
            syncs = (step + 1) % period == 0
            for optimizer in (ours, theirs) if step % period == 0 else ():
                optimizer.zero_grad(set_to_none)
            with nullcontext() if syncs else ddp.no_sync():
                ddp(torch.randn(5, 24, device=device), step).square().sum().backward()
            for optimizer in (ours, theirs) if syncs else ():
                optimizer.step()
            if step == leave and is_first:
                break

    if first_run:
        train(name and f"{name}-first", first_run)
    train(name, total - first_run)
    return state_bits(parts)


def differing_styles(report, rendezvous, rank, ranks, device, url, client):
    join_team(rendezvous, rank, ranks)
    client = numd.Client(url, client=client)
    differing = []
    for number, style in enumerate(OF_TWO_RANKS if ranks == 2 else STYLES):
        report(number)
        options = dict(STYLES[style])
        stops, name = options.pop("stops", [1, 3]), f"run{number}"
        for i, total in enumerate([*stops, STEPS]):
            resumed = life(rank, device, client, name, total, i == 0, **options)
        if resumed != life(rank, device, client, None, STEPS, False, **options):
            differing.append(style)
    return differing


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_resume_bit_for_bit(processes, tmp_path, client, device, ranks):
    place = {"rendezvous": tmp_path / "rendezvous", "url": client.url, "client": client.name}
    team = [
        processes.start(differing_styles, rank=rank, ranks=ranks, device=device, **place)
        for rank in range(ranks)
    ]
    assert [rank.result() for rank in team] == [[]] * ranks
