#!/usr/bin/env python3
"""Trains models with torch's fused AdamW and with numd's, and compares time and device memory.

An iteration is the forward and backward passes under bf16 autocast, clipping, the step and
zero_grad. The loss is not read, and numd's check for NaN is on. The sides take turns at bursts of
iterations, each from an idle card to an idle card, and a time is that of the median burst. Memory
is how much more of the card is in use after a side has trained, in any process. Exits with 1 if the
losses part.
"""

import gc
import statistics
import sys
from functools import partial

import torch
from harness import daemon, make_parser, milliseconds
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, ResNetConfig, ResNetForImageClassification

import numd.torch  # isort: skip

CLIP_NORM = 1.0
WARM_UP_STEPS = 3
WORST_LOSS_GAP = 0.05  # relative; bf16 and atomic sums make any two runs drift apart


def mlp(batch=256):
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    model, x, y = nn.Sequential(*layers), torch.randn(batch, 784), torch.randint(10, [batch])
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def resnet(batch=128):
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).train()
    x, y = torch.randn(batch, 3, 224, 224), torch.randint(1000, [batch])
    return model, lambda: model(x, labels=y).loss


def gpt2(layers, heads, batch):
    dropout = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    config = GPT2Config(n_layer=layers, n_head=heads, n_embd=64 * heads, use_cache=False, **dropout)
    model, x = GPT2LMHeadModel(config), torch.randint(config.vocab_size, [batch, 1024])
    return model, lambda: model(x, labels=x).loss


MODELS = {
    "mlp": mlp,
    "resnet50": resnet,
    "gpt2-small": partial(gpt2, layers=12, heads=12, batch=8),
    "gpt2-large": partial(gpt2, layers=36, heads=20, batch=2),
}


class Trainer:
    """Without numd's keywords it is torch's side."""

    def __init__(self, build, device, micro_batches=1, **keywords):
        torch.manual_seed(0)
        with torch.device(device):
            model, self.loss_of = build()
        self.params, self.device = list(model.parameters()), device
        self.micro_batches, self.clips = micro_batches, not keywords
        if keywords:
            self.optimizer = numd.torch.AdamW(self.params, 1e-5, clip_norm=CLIP_NORM, **keywords)
        else:
            self.optimizer = torch.optim.AdamW(self.params, 1e-5, fused=True)

    def train(self, steps):
        for _ in range(steps):
            for _ in range(self.micro_batches):
                with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                    loss = self.loss_of()
                loss.backward()
            if self.clips:
                nn.utils.clip_grad_norm_(self.params, CLIP_NORM)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()


def used_mib(device):
    if device != "cuda":
        return 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**20


def warmed_up(make, device):
    """Gives the trainer, and the memory that it has taken."""
    gc.collect()
    torch.cuda.empty_cache()
    before = used_mib(device)
    trainer = make()
    trainer.train(WARM_UP_STEPS)
    return trainer, used_mib(device) - before


def take_turns(sides, bursts, seconds):
    """Gives each side's milliseconds an iteration, and its last loss."""
    device = sides[0].device
    slowest = max(milliseconds(partial(side.train, 2), device)[0] / 2 for side in sides)
    steps = max(2, round(1e3 * seconds / slowest))
    rounds = [[milliseconds(partial(s.train, steps), device) for s in sides] for _ in range(bursts)]
    return [
        (statistics.median(time for time, _ in own) / steps, float(own[-1][1]))
        for own in zip(*rounds, strict=True)
    ]


def compare(name, client, options):
    """Prints a row, and says whether numd's loss follows torch's."""
    theirs = partial(Trainer, MODELS[name], options.backend, options.micro_batches)
    ours = partial(theirs, client=client, transport=options.transport, wait=options.wait)
    theirs().train(1)  # which loads the kernels, so that neither side is charged for them
    sides, memory = zip(*(warmed_up(make, options.backend) for make in (theirs, ours)), strict=True)
    times, losses = zip(*take_turns(sides, options.bursts, options.seconds), strict=True)
    print(
        f"{name:11}{times[0]:10.3f}{times[1]:10.3f}{times[1] / times[0]:7.3f}"
        f"{memory[0]:11.0f}{memory[1]:10.0f}{losses[0]:12.4f}{losses[1]:10.4f}",
        flush=True,
    )
    return abs(losses[1] - losses[0]) <= WORST_LOSS_GAP * losses[0]


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--transport", choices=["map", "send"], default="map")
    parser.add_argument("--wait", action="store_true", help="have numd's steps wait for the card")
    parser.add_argument("--micro-batches", type=int, default=1, help="that a step accumulates")
    parser.add_argument("--bursts", type=int, default=5, help="for each side")
    parser.add_argument("--seconds", type=float, default=1.0, help="that a burst takes")
    options = parser.parse_args()
    with daemon(options) as client:
        print("model        torch ms   numd ms  ratio  torch MiB  numd MiB  torch loss numd loss")
        parted = [name for name in options.models if not compare(name, client, options)]
    if parted:
        sys.exit(f"numd's loss does not follow torch's for {', '.join(parted)}")


if __name__ == "__main__":
    main()
