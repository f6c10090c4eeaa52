"""The model and the data that both frameworks' scripts train with."""

import random

import numd.torch
import numpy as np
import torch
import torch._dynamo  # Every optimizer imports it, and so each life would.
from torch import nn
from torch.utils.data import Dataset, IterableDataset

FEATURES = 6


def make_network(frozen):
    network = nn.Sequential(
        nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 1)
    )
    network[0].requires_grad_(not frozen)
    return network


def make_optimizer(kind, model, **options):
    """`kind` is "torch", or numd's transport."""
    if kind == "torch":
        return torch.optim.AdamW(model.parameters(), lr=0.02)
    return numd.torch.AdamW(model.named_parameters(), lr=0.02, transport=kind, **options)


class Rows(Dataset):
    """With noise, each row draws from all three global generators, as augmentation does."""

    def __init__(self, count, noise=0.0, seed=0):
        self.x = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (torch.randn(FEATURES) + np.random.rand() - random.random())
        return {"x": x, "labels": self.x[index, :3].sum(0, keepdim=True)}


class Stream(IterableDataset):
    """Rows without a length, in a new order at each pass."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[i] for i in torch.randperm(len(self.rows)).tolist())
