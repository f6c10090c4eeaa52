"""Training scripts, for use in the test's own process and in forked ones."""

import copy
import datetime
import hashlib
import os
import random
import signal
from contextlib import nullcontext

import numd
import numd.torch
import numpy as np
import torch
from numd._http import Request
from torch import distributed, nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def listed_runs(client):
    return client._transport.json(Request("GET", "/v1/runs"))["runs"]


def remove_run(client, name):
    client._transport.json(Request("DELETE", f"/v1/runs/{name}"))


def stored(client, name="run"):
    """The newest checkpoint's metadata, and the dtype and shape of each tensor."""
    client._transport.json(Request("GET", f"/v1/runs/{name}"))
    return client._transport.json(Request("GET", f"/v1/runs/{name}/checkpoint?view=info"))


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def bits(value):
    """A nest of plain values that are equal just if the bits are, which holds for NaN too."""
    if isinstance(value, torch.Tensor):
        tensor = value.to_local() if hasattr(value, "to_local") else value
        flat = tensor.detach().to_dense().cpu().reshape(-1).clone()
        digest = hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
        return f"{tensor.dtype} {list(tensor.shape)} {digest}"
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items() if key != "param_names"}
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    return repr(value)


def state_bits(parts):
    return bits({name: part.state_dict() for name, part in parts.items()})


class Holder:
    """A part whose state is any value."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def small_model(width=8):
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 4)
    return nn.Sequential(*layers)


class Script:
    """`prepare` may change the model, and `params` picks what the optimizer gets of it."""

    def __init__(
        self,
        client,
        device,
        kind=numd.torch.AdamW,
        seed=0,
        build=small_model,
        prepare=lambda model: None,
        params=nn.Module.named_parameters,
        schedule=lambda optimizer: CosineAnnealingLR(optimizer, 20),
        **options,
    ):
        seed_all(seed)
        self.client, self.device = client, device
        self.model = build().to(device)
        prepare(self.model)
        if issubclass(kind, numd.torch.Optimizer):
            options["client"] = client
        self.optimizer = kind(params(self.model), **{"lr": 0.01, **options})
        self.parts = {"model": self.model, "optimizer": self.optimizer}
        self.scheduler = schedule and schedule(self.optimizer)
        if schedule:
            self.parts["scheduler"] = self.scheduler
        self.run = None

    def open(self, name="run", **options):
        self.run = numd.torch.Run(
            name, self.parts, **{"client": self.client, "every": 2, **options}
        )
        return self

    def backward(self):
        x = torch.randn(6, 4, device=self.device, dtype=next(self.model.parameters()).dtype)
        target = x * random.random() + np.random.rand()
        (self.model(x) - target).square().mean().backward()

    def iterate(self, step):
        self.backward()
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        self.optimizer.zero_grad()

    def train(self, total, stop=None):
        """With `stop`, it breaks off at the end of that iteration. Without a run, it has none."""
        for step in self.run.steps(total) if self.run else range(total):
            self.iterate(step)
            if step == stop:
                break
        return self

    @property
    def bits(self):
        return state_bits(self.parts)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def small_script(report, url, client, device, total, die_at=None, options=None, **run_options):
    script = Script(numd.Client(url, client=client), device, **options or {}).open(**run_options)
    first = script.run.step
    for step in script.run.steps(total):
        report(step)
        script.iterate(step)
        if step == die_at:
            script.run.checkpoints  # noqa: B018 (It waits for the copy.)
            die()
    return first, script.bits


def table(rows):
    generator = torch.Generator().manual_seed(7)
    x = torch.randn(rows, 4, generator=generator)
    return TensorDataset(x, x.flip(1) + 0.1 * torch.randn(rows, 4, generator=generator))


def swap(model, ema):
    for ours, theirs in zip(model.parameters(), ema.parameters(), strict=True):
        kept = ours.data.clone()
        ours.data.copy_(theirs.data)
        theirs.data.copy_(kept)


def whole_script(report, url, client, device, transport, name, epochs):
    """Everything that a real script has besides its optimizer. Without a name it has no Run."""
    seed_all(0)
    model = small_model(16).to(device)
    ema = copy.deepcopy(model).requires_grad_(False)
    client = numd.Client(url, client=client)
    optimizer = numd.torch.AdamW(model[:2].parameters(), 0.01, client=client, transport=transport)
    second = torch.optim.SGD(model[3].parameters(), lr=0.05, momentum=0.9)
    loader = DataLoader(table(40), batch_size=8, shuffle=True)
    scheduler = CosineAnnealingLR(optimizer, epochs * len(loader))
    # The scale grows until a gradient overflows, so that some steps are skipped.
    scaler = torch.amp.GradScaler(device, 2.0**120, growth_factor=16, growth_interval=2)
    scores = Holder({"validation": []})
    parts = {"model": model, "ema": ema, "optimizer": optimizer, "second": second}
    parts |= {"scheduler": scheduler, "scaler": scaler, "scores": scores}
    if name:
        batches = numd.torch.Run(name, parts, every=2).batches(loader, epochs)
    else:
        batches = enumerate(batch for _ in range(epochs) for batch in loader)
    for step, (x, y) in batches:
        report(step)
        optimizer.zero_grad()
        second.zero_grad()
        scaler.scale((model(x.to(device)) - y.to(device)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.step(second)
        scaler.update()
        scheduler.step()
        for average, param in zip(ema.parameters(), model.parameters(), strict=True):
            average.data.lerp_(param.data, 0.1)
        if step % 3 == 2:
            swap(model, ema)
            model.eval()
            with torch.no_grad():
                scores.state["validation"].append(
                    model(loader.dataset[:][0].to(device)).sum().item()
                )
            model.train()
            swap(model, ema)
    return state_bits(parts)


def join_team(rendezvous, rank, size=2):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    patience = datetime.timedelta(seconds=60)
    distributed.init_process_group(
        "cpu:gloo,cuda:gloo", f"file://{rendezvous}", rank=rank, world_size=size, timeout=patience
    )


def sharded(model, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def team_script(
    report, rendezvous, rank, url, client, device, style, name, epochs, die_at=None, **run_options
):
    """One of two ranks, which step after every second batch. Without a name it has no Run."""
    join_team(rendezvous, rank)
    seed_all(0)
    model = small_model(7).to(device)
    seed_all(rank + 1)
    model = (
        sharded(model, device) if style == "fsdp" else nn.parallel.DistributedDataParallel(model)
    )
    params = list(model.parameters())
    client = numd.Client(url, client=client)
    optimizer = numd.torch.AdamW(params[:4], 0.01, client=client, clip_norm=1.0)
    second = torch.optim.Adam(params[4:], lr=0.01)
    sampler = DistributedSampler(data := table(48))
    loader = DataLoader(data, batch_size=4, sampler=sampler)
    scheduler = CosineAnnealingLR(optimizer, epochs * len(loader))
    parts = {"model": model, "optimizer": optimizer, "second": second, "scheduler": scheduler}

    def plainly():
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            yield from loader

    run = name and numd.torch.Run(name, parts, **{"every": 3, **run_options})
    first = run and run.step
    for step, (x, y) in run.batches(loader, epochs) if run else enumerate(plainly()):
        report(step)
        syncs = step % 2 == 1
        if style == "fsdp":
            model.set_requires_gradient_sync(syncs)
        with model.no_sync() if style == "ddp" and not syncs else nullcontext():
            (model(x.to(device)) - y.to(device)).square().mean().backward()
        if syncs:
            for each in optimizer, second:
                each.step()
                each.zero_grad()
            scheduler.step()
        if step == die_at:
            run.checkpoints  # noqa: B018 (It waits for the copy.)
            distributed.barrier()
            die()
    return first, state_bits(parts)
