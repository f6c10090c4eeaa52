#!/usr/bin/env python3
"""Trains one model on several ranks, each of which owns a shard of AdamW on a daemon of its own.

    torchrun --nproc-per-node 2 train_sharded.py http://127.0.0.1:7900 http://127.0.0.1:7901

DDP averages the gradients. Each rank has its daemon step the parameters that it owns, and sends
their new values to the others. Kill it at any moment and run it again: it carries on. With
--checkpoints it also outlasts the crash of a daemon.
"""

import argparse
import os
import re
from pathlib import Path

import numd
import numd.torch
import torch
import torch.distributed as dist
from torch import nn

FEATURES = 16
BATCH = 64  # of all ranks together
LR = 1e-2


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("urls", nargs="+", metavar="URL", help="each rank's daemon, in order")
    parser.add_argument("--name", default="sharded", help="of the run in numd")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the daemon's")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="default: none")
    parser.add_argument("--every", type=int, default=50, metavar="STEPS", help="for --checkpoints")
    return parser


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 1)
    )


def loss_of(model, step, rank=0, ranks=1):
    """The rank's part of the mean loss. The batch follows from `step`, so a rerun needs no more."""
    batch = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
    x = batch[rank::ranks].to(next(model.parameters()).device)
    errors = model(x).squeeze(1) - torch.sin(x[:, :4].sum(1))
    return errors.square().sum() * ranks / BATCH  # DDP divides by ranks


def deal(model, ranks):
    """Each rank's parameters by name. The largest goes first, to the rank that has least."""
    shards = [{} for _ in range(ranks)]
    for name, param in sorted(model.named_parameters(), key=lambda item: -item[1].numel()):
        min(shards, key=lambda shard: sum(p.numel() for p in shard.values()))[name] = param
    if not all(shards):
        raise SystemExit(f"the model has too few parameters to give one to each of {ranks} ranks")
    return shards


class Checkpoints:
    """A rank's files, one for each saved step. Other ranks may have their folders elsewhere.

    Snapshots cannot serve for this: a daemon keeps only its latest, taken at a time of its own.
    """

    def __init__(self, folder, name):
        self.folder, self.name = folder, f"{name}-{dist.get_rank()}"
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, step):
        return self.folder / f"{self.name}.{step}.pt"

    def steps(self):
        pattern = rf"{re.escape(self.name)}\.(\d+)\.pt"
        return {int(m[1]) for name in os.listdir(self.folder) if (m := re.fullmatch(pattern, name))}

    def newest(self):
        """The last step that every rank has, or 0."""
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, self.steps())
        return max(set.intersection(*everyone), default=0)

    def save(self, step, content):
        """Older files go only once every rank has this one on its disk."""
        draft = self.path("draft")
        with draft.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path(step))
        folder = os.open(self.folder, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
        dist.barrier()
        for other in self.steps() - {step}:
            self.path(other).unlink()

    def load(self, step):
        return torch.load(self.path(step), weights_only=True)


class ShardedAdamW:
    """Steps all the shards, as one.

    The daemons cannot step at the same instant, so a job may die with some of them a step behind.
    Their gradients could not be computed again, since the others' weights have moved on. So no
    rank steps until every daemon holds its gradients, and a rerun has those behind catch up.
    """

    def __init__(self, model, client, name, checkpoints):
        self.shards = deal(model, dist.get_world_size())
        self.own = self.shards[dist.get_rank()]
        self.client, self.name = client, f"{name}-{dist.get_rank()}"
        self.ready = f"torch/{self.name}/.ready"  # the step whose gradients the daemon holds
        self.device = next(model.parameters()).device
        self.check_order(name)
        saved = checkpoints.newest() if checkpoints else 0
        if self.catch_up(saved):
            self.optimizer = self.make_optimizer(resume=True)
        else:
            self.load_state_dict(checkpoints.load(saved))
        for param in self.own.values():
            param.grad = torch.zeros_like(param)
        self.zero_grad()
        self.share_weights()

    def make_optimizer(self, resume):
        return numd.torch.AdamW(
            self.own.items(), lr=LR, client=self.client, name=self.name, resume=resume
        )

    def state_dict(self):
        weights = {name: param.detach().cpu().clone() for name, param in self.own.items()}
        return {"weights": weights, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, saved):
        """The shard is at step 0 until it is whole, so a rerun would load it again."""
        for name, param in self.own.items():
            param.data.copy_(saved["weights"][name])
        self.optimizer = self.make_optimizer(resume=False)
        self.optimizer.load_state_dict(saved["optimizer"])

    def check_order(self, name):
        """With the URLs swapped, no rank would find its shard, and all would start afresh."""
        shards = {f"{name}-{rank}" for rank in range(len(self.shards))}
        held = shards & {run.name for run in self.client.optimizers()}
        misplaced = torch.tensor(int(bool(held) and self.name not in held), device=self.device)
        dist.all_reduce(misplaced)
        if misplaced:
            raise SystemExit(
                "a daemon holds another rank's shard and not its own; "
                "give the URLs in their earlier order, or another --name"
            )

    def catch_up(self, saved):
        """Brings all shards to one step. False if the checkpoint of step `saved` must do that."""
        try:
            run = self.client.optimizer(self.name)
        except numd.NotFound:
            run = None
        steps = run.steps if run else 0
        ready = int(self.client.get(self.ready)) if self.client.buffers(self.ready) else 0
        everyone = [torch.tensor([0, 0], device=self.device) for _ in self.shards]
        dist.all_gather(everyone, torch.tensor([steps, ready], device=self.device))
        counts, readies = torch.stack(everyone).T.tolist()
        goal = max(counts)
        agree = all(n == goal or n + 1 == r == goal for n, r in zip(counts, readies, strict=True))
        if saved and (goal < saved or not agree):
            return False
        if not agree:
            raise SystemExit(
                f"the shards are at steps {counts}, so a daemon has lost work or the URLs have "
                "changed; give the --checkpoints of this run, or another --name"
            )
        if steps < goal:
            run.step()
        return True

    def step(self):
        # Mapped gradients are in the daemon already.
        if self.optimizer.transport == "send":
            gradients = {f"{name}.grad": param.grad for name, param in self.own.items()}
            self.client.put_many(gradients, prefix=f"torch/{self.name}/")
        elif self.device.type == "cuda":
            torch.cuda.synchronize()
        self.client.put(self.ready, self.optimizer.steps + 1)
        dist.barrier()
        self.optimizer.step()
        self.share_weights()

    def zero_grad(self):
        self.optimizer.zero_grad(set_to_none=False)  # keeps mapped gradients in the daemon
        for shard in self.shards:
            if shard is not self.own:
                for param in shard.values():
                    param.grad = None

    def share_weights(self):
        for owner, shard in enumerate(self.shards):
            for param in shard.values():
                dist.broadcast(param.detach(), owner)


def train(options, client, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = make_model().to(device)
    checkpoints = options.checkpoints and Checkpoints(options.checkpoints, options.name)
    sharded = ShardedAdamW(model, client, options.name, checkpoints)
    replica = nn.parallel.DistributedDataParallel(model)
    optimizer = sharded.optimizer
    print(f"rank {rank} from step {optimizer.steps}; {optimizer.transport}\n", end="", flush=True)
    for step in range(optimizer.steps, options.steps):
        loss = loss_of(replica, step, rank, ranks)
        loss.backward()
        sharded.step()
        sharded.zero_grad()
        if checkpoints and (step + 1) % options.every == 0:
            checkpoints.save(step + 1, sharded.state_dict())
        if rank == 0:
            print(f"step {step + 1} loss {loss.item():.4f}", flush=True)


def main(arguments=None):
    parser = make_parser()
    options = parser.parse_args(arguments)
    if os.environ.get("WORLD_SIZE") != str(len(options.urls)):
        parser.error(
            f"start this with torchrun, and a rank for each of the {len(options.urls)} URLs"
        )
    if options.every < 1:
        parser.error("--every must be at least 1")
    client = numd.Client(options.urls[int(os.environ["RANK"])])
    if (options.device or client.info()["backend"]) == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    try:
        train(options, client, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
