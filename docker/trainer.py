"""The compose file's trainer: fits a line, with weights that are numd's memory.

Usage: trainer.py TOKEN_FILE. If it is killed, a rerun carries on from its last checkpoint.
"""

import sys
from pathlib import Path

import numd
import numd.torch
import torch

client = numd.Client(token=Path(sys.argv[1]).read_text().strip())
device = "cuda" if client.info()["backend"] == "cuda" else "cpu"
torch.manual_seed(0)
model = torch.nn.Linear(16, 1, device=device)
optimizer = numd.torch.AdamW(model.named_parameters(), lr=0.05, client=client, transport="map")
run = numd.torch.Run("line", {"model": model, "optimizer": optimizer}, every=50)


def draw_loss():
    x = torch.randn(256, 16, device=device)
    return torch.nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))


for step in run.steps(1000):
    loss = draw_loss()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step}, loss {loss.item():.4f}", flush=True)
print(f"trained for {run.step} steps, loss {draw_loss().item():.6e}")
