#!/usr/bin/env python3
"""Trains one model with FSDP2. Each rank keeps its shard of the run on a daemon of its own.

    torchrun --nproc-per-node 2 train_sharded.py http://127.0.0.1:7900 http://127.0.0.1:7901

Kill any rank or daemon, and run it again: it carries on from the last checkpoint that all hold.
"""

import argparse
import os

import numd
import numd.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FEATURES = 16
BATCH = 64  # of all ranks together
LR = 1e-2
CLIP_NORM = 1.0


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("urls", nargs="+", metavar="URL", help="each rank's daemon, in order")
    parser.add_argument("--name", default="sharded", help="of the run in numd")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, metavar="STEPS", help="between checkpoints")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the daemon's")
    return parser


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 1)
    )


def loss_of(model, device, rank=0, ranks=1):
    """The loss on this rank's rows of a new batch. Every rank draws the same batch."""
    x = torch.randn(BATCH, FEATURES)[rank::ranks].to(device)
    errors = model(x).squeeze(1) - torch.sin(x[:, :4].sum(1))
    return errors.square().sum() * ranks / BATCH  # FSDP2 divides the gradients by ranks


def train(options, client, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,))
    model = make_model()
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    optimizer = numd.torch.AdamW(
        model.named_parameters(), lr=LR, clip_norm=CLIP_NORM, client=client
    )
    parts = {"model": model, "optimizer": optimizer}
    run = numd.torch.Run(options.name, parts, every=options.every)
    for step in run.steps(options.steps):
        loss = loss_of(model, device, rank, ranks)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step + 1} loss {loss.item():.4f}", flush=True)
    return model


def main():
    parser = make_parser()
    options = parser.parse_args()
    if os.environ.get("WORLD_SIZE") != str(len(options.urls)):
        parser.error(
            f"start this with torchrun, and a rank for each of the {len(options.urls)} URLs"
        )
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
