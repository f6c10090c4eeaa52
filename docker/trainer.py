"""The compose file's trainer: fits a line, with weights that are numd's memory.

Usage: trainer.py TOKEN_FILE. Each run carries on from the one before.
"""

import sys
from pathlib import Path

import numd
import numd.torch
import torch

client = numd.Client(token=Path(sys.argv[1]).read_text().strip())
device = "cuda" if client.info()["backend"] == "cuda" else "cpu"
model = torch.nn.Linear(16, 1, device=device)
optimizer = numd.torch.AdamW(
    model.named_parameters(), lr=0.05, client=client, name="line", transport="map"
)

for _ in range(200):
    x = torch.randn(256, 16, device=device)
    loss = torch.nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"step {optimizer.steps}, loss {loss.item():.4f}")
