"""A pass over a plain DataLoader goes on from any batch, as if it had never stopped."""

import itertools
import random

import numd
import numd.torch
import numpy as np
import pytest
import torch
from numd.torch._runs.generators import global_states, set_global_states
from numd.torch._runs.passes import Passes
from run_scripts import Holder, bits, seed_all
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")

EPOCHS = 3


def noise():
    return torch.rand((), dtype=torch.float64).item() + np.random.rand() + random.random()


class Augmented(data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(5)
        self.loaded = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.loaded += 1
        return index, noise() + self.rng.random()


class Stream(data.IterableDataset):
    """Its shuffle buffer remembers draws from the generator that the training uses too."""

    def __iter__(self):
        waiting = []
        for index in range(6):
            waiting.insert(random.randrange(len(waiting) + 1), index)
            if len(waiting) > 2:
                yield waiting.pop(), noise()
        yield from ((index, 0.0) for index in waiting)


class LazySampler(data.Sampler):
    def __iter__(self):
        left = list(range(6))
        while left:
            yield left.pop(torch.randint(len(left), ()).item())


def own():
    return torch.Generator().manual_seed(3)


def loader(dataset=Augmented, **options):
    return data.DataLoader(dataset(), **{"batch_size": 2, **options})


LOADERS = {
    "in order": loader,
    "shuffled": lambda: loader(shuffle=True),
    "own generator": lambda: loader(shuffle=True, generator=own()),
    "unbatched": lambda: loader(shuffle=True, batch_size=None),
    "replacement": lambda: loader(sampler=data.RandomSampler(range(6), True, generator=own())),
    "weighted": lambda: loader(sampler=data.WeightedRandomSampler([1, 2, 3], 6)),
    "distributed": lambda: loader(sampler=data.DistributedSampler(range(6), 1, 0)),
    "workers": lambda: loader(shuffle=True, num_workers=1),
    "persistent": lambda: loader(shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: loader(Stream),
    "stream in a worker": lambda: loader(Stream, num_workers=1),
    "lazy sampler": lambda: loader(sampler=LazySampler()),
    "list": lambda: [(1, 0.5), (2, 0.5)],
}
INTERLEAVED = {"stream", "lazy sampler", "replacement"}
"""These get streams of their own once the training draws from the same generators."""


def plain_loop(make, training):
    seed_all(0)
    batches, seen = make(), []
    for epoch in range(EPOCHS):
        if hasattr(getattr(batches, "sampler", None), "set_epoch"):
            batches.sampler.set_epoch(epoch)
        seen += [bits([*batch, training()]) for batch in batches]
    return seen


def resumed_loop(make, training, saved=None):
    """What it sees, and the state after each batch and after each epoch."""
    seed_all(99 if saved else 0)
    passes, seen, states = Passes(make()), [], []
    if saved:
        passes.load_state_dict(saved[0])
        set_global_states(saved[1])
    while passes.epoch < EPOCHS:
        for batch in passes:
            seen.append(bits([*batch, training()]))
            states.append((len(seen), (passes.state_dict(), global_states())))
        states.append((len(seen), (passes.state_dict(), global_states())))
    return seen, states


@pytest.mark.parametrize("kind", LOADERS)
def test_it_goes_on_from_any_batch(kind):
    seen, states = resumed_loop(LOADERS[kind], noise)
    assert len(seen) >= 2 * EPOCHS
    forks = getattr(LOADERS[kind](), "num_workers", 0)
    for done, saved in states[5:8] if forks else states:
        assert resumed_loop(LOADERS[kind], noise, saved)[0] == seen[done:], done


@pytest.mark.parametrize("kind", LOADERS)
def test_the_batches_are_those_of_a_plain_loop(kind):
    training = (lambda: 0) if kind in INTERLEAVED else noise
    ours, plain = resumed_loop(LOADERS[kind], training)[0], plain_loop(LOADERS[kind], training)
    if kind == "persistent":  # The workers of later epochs are new, and draw other noise.
        assert ours[:3] == plain[:3] and len({sample for _, sample, _ in ours}) == len(ours)
        ours, plain = ([(order, drawn) for order, _, drawn in each] for each in (ours, plain))
    assert ours == plain


def test_skipped_batches_are_not_loaded():
    _, states = resumed_loop(LOADERS["shuffled"], noise)
    passes = Passes(LOADERS["shuffled"]())
    passes.load_state_dict(states[1][1][0])
    assert len(list(passes)) == 1 and passes.loader.dataset.loaded == 2


def open_run(client, **options):
    seed_all(0)
    log = Holder({"seen": []})
    return numd.torch.Run("run", {"log": log}, client=client, every=1, **options), log


@pytest.mark.parametrize("stop", range(1, 9))
def test_a_run_goes_through_two_loaders(client, stop):
    def life(stop=None, **options):
        run, log = open_run(client, **options)
        first, second = LOADERS["own generator"](), LOADERS["stream"]()
        for step, batch in itertools.chain(run.batches(first), run.batches(second, 3)):
            log.state["seen"].append(bits([step, *batch, noise()]))
            if step == stop:
                break
        return log.state["seen"]

    expected = life()
    life(stop, resume=False)
    assert life() == expected and len(expected) == 9


def test_steps_can_follow_batches(client):
    def life(stop=None, **options):
        run, log = open_run(client, **options)
        log.state["seen"] += [noise() for _ in run.batches([1, 2])]
        noise()
        for step in run.steps(5):
            log.state["seen"].append(noise())
            if step == stop:
                break
        return log.state["seen"]

    expected = life()
    life(3, resume=False)
    assert life() == expected


def test_a_finished_run_can_get_more_epochs(client):
    def life(epochs, **options):
        run, _ = open_run(client, **options)
        return [bits([*each, noise()]) for each in run.batches(LOADERS["own generator"](), epochs)]

    assert life(2) + life(2, resume=True) + life(3, resume=True) == life(3, resume=False)


def test_a_batch_that_was_left_comes_again(client):
    run, _ = open_run(client)
    batches = loader(shuffle=True)
    left = run.batches(batches)
    _, (step, (indices, _)) = next(left), next(left)
    again = run.batches(batches)
    assert bits(next(again)[1][0]) == bits(indices) and run.step == step == 1
    del left
    assert [step for step, _ in again] == [2]


def test_another_loader_is_a_conflict(client):
    list(itertools.islice(open_run(client)[0].batches(loader()), 2))
    with pytest.raises(numd.Conflict, match=r"has 3 batches, not 2.*resume=True"):
        next(open_run(client)[0].batches(loader(batch_size=3)))


def test_loaders_that_cannot_be_resumed_are_refused(client):
    run, log = open_run(client)
    with pytest.raises(ValueError, match="in_order"):
        run.batches(loader(num_workers=1, in_order=False))
    with pytest.raises(ValueError, match=r"'log' keeps its own place"):
        run.batches(log)
    with pytest.raises(ValueError, match="no batch in epoch 1"):
        list(run.batches(iter([1, 2]), 2))
    assert list(run.batches([3], 2)) == [(2, 3)]
    with pytest.raises(ValueError, match="epochs counts all"):
        run.batches([3])
