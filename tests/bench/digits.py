#!/usr/bin/env python3
"""Trains and prunes a small network on scikit-learn's digits, through numd, and checks two claims:

  1. MicroAdam, M-FAC and sparse M-FAC each come within one point of AdamW's held-out accuracy.
  2. One-shot numd.torch.prune to 80% keeps more held-out accuracy than magnitude pruning.

The 1,797 images are split once: 60% to train, 20% to validate and 20% held out. A seed sets the
first weights and the order of the batches, and figures are means over the seeds. --tune searches
each method's grid for the lowest validation loss; without it, the settings are those that it
chose. The held-out images decide nothing. Exits with 1 if a claim fails.
"""

import copy
import itertools
import math
import statistics
import sys
from functools import partial

import torch
from harness import daemon, make_parser, numd
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import cross_entropy

WIDTH, BATCH, EPOCHS = 64, 64, 30
WINDOW = 64  # of the M-FACs
SPARSITY, PRUNING_GRADIENTS = 0.8, 256

OPTIMIZERS = {
    "AdamW": numd.torch.AdamW,
    "MicroAdam": numd.torch.MicroAdam,
    "MFAC": partial(numd.torch.MFAC, m=WINDOW),
    "SparseMFAC": partial(numd.torch.SparseMFAC, m=WINDOW),
}
GRIDS = {
    "AdamW": dict(lr=[3e-3, 1e-2, 3e-2, 1e-1], weight_decay=[0, 0.01, 0.1, 0.3]),
    "MicroAdam": dict(lr=[3e-3, 1e-2, 3e-2, 1e-1], weight_decay=[0, 0.01, 0.1, 0.3]),
    "MFAC": dict(lr=[1e-3, 3e-3, 1e-2, 3e-2], damp=[1e-5, 1e-4, 1e-3, 1e-2]),
    "SparseMFAC": dict(lr=[1e-3, 3e-3, 1e-2, 3e-2], damp=[1e-5, 1e-4, 1e-3, 1e-2]),
    "magnitude": dict(by_layer=[False, True]),
    "prune": dict(block=[64, 512, 4096], damp=[1e-7, 1e-6, 1e-5, 1e-4, 1e-3]),
}
CHOSEN = {
    "AdamW": dict(lr=0.03, weight_decay=0.1),
    "MicroAdam": dict(lr=0.03, weight_decay=0.01),
    "MFAC": dict(lr=0.01, damp=1e-3),
    "SparseMFAC": dict(lr=0.01, damp=1e-4),
    "magnitude": dict(by_layer=False),
    "prune": dict(block=4096, damp=1e-6),
}


def load_splits(device):
    """Images and labels: for training, for validation, and held out."""
    images, labels = load_digits(return_X_y=True)
    train, rest = train_test_split(
        range(len(labels)), test_size=0.4, random_state=0, stratify=labels
    )
    validation, held_out = train_test_split(
        rest, test_size=0.5, random_state=0, stratify=labels[rest]
    )
    images, labels = torch.tensor(images / 16).float().to(device), torch.tensor(labels).to(device)
    return [(images[part], labels[part]) for part in (train, validation, held_out)]


def train(client, name, data, seed, **settings):
    images, labels = data
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)).to(images.device)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(labels)).split(BATCH)]
    optimizer = OPTIMIZERS[name](model.parameters(), **settings, client=client, name="digits")
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    try:
        for batch in batches:
            optimizer.zero_grad()
            cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    finally:
        optimizer.discard()
    return copy.deepcopy(model)


def count_zeros(tensor):
    return int((tensor == 0).sum())


def matrices(model):
    return [param for param in model.parameters() if param.ndim == 2]


@torch.no_grad()
def prune_by_magnitude(models, seed, by_layer):
    model = copy.deepcopy(models[seed])
    for group in [[each] for each in matrices(model)] if by_layer else [matrices(model)]:
        flat = nn.utils.parameters_to_vector(group)
        flat[flat.abs().argsort()[: int(SPARSITY * len(flat))]] = 0
        nn.utils.vector_to_parameters(flat, group)
    return model


def prune_by_fisher(client, data, models, seed, **settings):
    """Each gradient is one training image's."""
    images, labels = data
    model = copy.deepcopy(models[seed])
    torch.manual_seed(seed)
    numd.torch.prune(
        model,
        torch.randperm(len(labels)).split(1),
        SPARSITY,
        loss=lambda model, batch: cross_entropy(model(images[batch]), labels[batch]),
        client=client,
        params=matrices(model),
        m=PRUNING_GRADIENTS,
        progress=False,
        **settings,
    )
    zeros, count = (sum(map(size, matrices(model))) for size in (count_zeros, torch.numel))
    if zeros < int(SPARSITY * count):
        sys.exit(f"prune zeroed only {zeros} of {count} weights")
    return model


@torch.no_grad()
def score(models, data):
    """The mean loss, and each model's accuracy in percent."""
    images, labels = data
    outputs = [model(images) for model in models]
    loss = statistics.mean(cross_entropy(each, labels).item() for each in outputs)
    return loss, [100 * (each.argmax(1) == labels).double().mean().item() for each in outputs]


def tune(name, make, seeds, validation):
    tried = []
    for values in itertools.product(*GRIDS[name].values()):
        settings = dict(zip(GRIDS[name], values, strict=True))
        try:
            loss, accuracies = score([make(seed, **settings) for seed in seeds], validation)
        except (numd.NonFiniteGradient, numd.NotPositiveDefinite) as refusal:
            print(f"  {name} {settings}: {refusal.code}")
            continue
        print(f"  {name} {settings}: loss {loss:.4f}, accuracy {statistics.mean(accuracies):.2f}")
        if math.isfinite(loss):
            tried.append((loss, settings))
    return min(tried, key=lambda each: each[0])[1]


def measure(name, make, splits, options):
    """Prints a method's line, and returns its models and their mean held-out accuracy."""
    seeds = range(options.seeds)
    settings = tune(name, make, seeds, splits[1]) if name in options.tune else CHOSEN[name]
    models = [make(seed, **settings) for seed in seeds]
    scores = [score(models, split) for split in splits]
    accuracies = scores[-1][1]
    print(
        f"{name:11}"
        + "".join(f"{loss:12.4f}" for loss, _ in scores)
        + f"{statistics.mean(accuracies):10.2f}  ({' '.join(f'{a:.2f}' for a in accuracies)})"
        + f"  {settings}"
    )
    return models, statistics.mean(accuracies)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tune", nargs="*", choices=GRIDS, help="these methods, or else all")
    options = parser.parse_args()
    options.tune = GRIDS if options.tune == [] else options.tune or ()
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(1)  # more would spin against the daemon's
    splits = load_splits(options.backend)
    models, accuracy = {}, {}
    with daemon(options) as client:
        print(f"{'loss on:':11}{'training':>12}{'validation':>12}{'held-out':>12}  accuracy")
        for name in OPTIMIZERS:
            make = partial(train, client, name, splits[0])
            models[name], accuracy[name] = measure(name, make, splits, options)
        for name, make in [
            ("magnitude", partial(prune_by_magnitude, models["AdamW"])),
            ("prune", partial(prune_by_fisher, client, splits[0], models["AdamW"])),
        ]:
            _, accuracy[name] = measure(name, make, splits, options)

    failed = [
        f"{name} is more than a point behind AdamW"
        for name in OPTIMIZERS
        if not accuracy[name] >= accuracy["AdamW"] - 1
    ]
    if not accuracy["prune"] > accuracy["magnitude"]:
        failed.append("prune keeps no more accuracy than magnitude pruning")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
