#!/usr/bin/env python3
"""Trains GPT-2 on the bytes of a text, with its weights and AdamW's state in numd.

Kill it at any moment and run it again: it carries on from its last checkpoint in numd.
Needs torch and transformers, and downloads nothing.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numd
import numd.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel

SIZES = {
    "tiny": dict(n_layer=2, n_head=4, n_embd=128, vocab_size=256),
    "small": dict(n_layer=12, n_head=12, n_embd=768),
    "medium": dict(n_layer=24, n_head=16, n_embd=1024),
}
SETTINGS = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False)
SETTINGS |= dict(bos_token_id=0, eos_token_id=0)
WARM_UP_STEPS = 20


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="default: NUMD_URL, or else the daemon on this host")
    parser.add_argument("--name", default="gpt2", help="of the run in numd")
    parser.add_argument(
        "--resume",
        action=argparse.BooleanOptionalAction,
        help="carry on even with other flags, or discard the run; default: only with the same",
    )
    parser.add_argument("--every", type=int, metavar="STEPS", help="between checkpoints")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=6e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def read_tokens(options):
    text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    if len(text) < options.context:
        raise SystemExit(f"the text has {len(text)} bytes, and --context is {options.context}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def make_model(options):
    torch.manual_seed(0)
    config = GPT2Config(**SIZES[options.size], **SETTINGS, n_positions=options.context)
    with torch.device(options.device):
        return GPT2LMHeadModel(config)


def train_step(model, optimizer, tokens, step, options):
    """Returns the loss. The batch and the rate follow from `step`, so a rerun needs no more."""
    windows = tokens.unfold(0, options.context, 1)
    generator = torch.Generator().manual_seed(step)
    chosen = torch.randint(len(windows), [options.batch], generator=generator)
    batch = windows[chosen].to(options.device, torch.long)

    decay = (1 + math.cos(math.pi * step / options.steps)) / 2
    for group in optimizer.param_groups:
        group["lr"] = options.lr * min((step + 1) / WARM_UP_STEPS, decay)

    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
        loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main():
    options = make_parser().parse_args()
    tokens = read_tokens(options)
    model = make_model(options)
    optimizer = numd.torch.AdamW(
        model.named_parameters(), betas=(0.9, 0.95), clip_norm=1.0, client=numd.Client(options.url)
    )
    parts = {"model": model, "optimizer": optimizer}
    run = numd.torch.Run(options.name, parts, every=options.every, resume=options.resume)
    print(f"from step {run.step}; {optimizer.transport}: {optimizer.transport_reason}")
    for step in run.steps(options.steps):
        loss = train_step(model, optimizer, tokens, step, options)
        print(f"step {step + 1} loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
