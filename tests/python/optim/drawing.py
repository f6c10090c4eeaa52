"""Seeded weights and gradients."""

import torch


def draw(params, seed):
    """`params` gives the dtype and the shape of each name."""
    random = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=random).to(dtype)
        for name, (dtype, shape) in params.items()
    }
