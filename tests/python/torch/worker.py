"""One of four workers, as a process."""

import hashlib
import os

import numd.torch
import torch
from twins import Trainer, make_model

WORKERS = 4
SETTINGS = {"lr": 0.01, "clip_norm": 0.5}


def batch_of(step, rank):
    return WORKERS * step + rank


def digest(trainer):
    return hashlib.sha256(b"".join(w.numpy().tobytes() for w in trainer.weights)).hexdigest()


def train(trainer, rank, steps, pipe):
    for step in range(trainer.optimizer.steps, steps):
        trainer.optimizer.zero_grad(set_to_none=rank % 2 == 0)
        trainer.backward(batch_of(step, rank))
        while trainer.optimizer.steps == step:
            try:
                trainer.optimizer.step()
            except numd.WorkersMissing as error:
                pipe.send(error.missing)


def serve(client, device, rank, pipe):
    """Trains each run that it is sent, up to some step, and answers with its weights' digest.

    Meanwhile it sends the list of each WorkersMissing, and redoes that step.
    """
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORKERS))
    torch.set_num_threads(1)
    while True:
        name, transport, steps = pipe.recv()
        model = make_model(device)
        place = {"client": client, "name": name, "transport": transport}
        optimizer = numd.torch.AdamW(
            model.parameters(), **SETTINGS, **place, workers="env", timeout=0.5
        )
        trainer = Trainer(model, optimizer)
        train(trainer, rank, steps, pipe)
        pipe.send(digest(trainer))
