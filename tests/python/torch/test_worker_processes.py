"""Four real processes that share one run."""

import multiprocessing
import time

import pytest
import worker
from twins import adamw, make_model, step_with_mean
from worker import WORKERS

PATIENCE_SECONDS = 120
MIXED = ["send", "map", "map", "send"]

pytestmark = pytest.mark.large


class Process:
    def __init__(self, client, device, rank):
        # They fork from one process that has imported torch, which takes longer than all the rest.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(client, device, rank, theirs))
        self.process.start()
        theirs.close()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def expect(self, wanted):
        """Passes over the lists of those that were missing only because they were slow."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self.pipe.poll(left):
            if (said := self.pipe.recv()) == wanted:
                return
            assert isinstance(said, list), f"the weights are {said}, not {wanted}"
        pytest.fail(f"the worker never said {wanted}")


@pytest.fixture
def processes(client, device):
    started = [Process(client, device, rank) for rank in range(WORKERS)]
    yield started
    for process in started:
        process.kill()


def alone(client, device, steps):
    """The digest of one trainer that is given the workers' mean."""
    options = {"client": client, "name": "alone", "resume": False}
    trainer = adamw(make_model(device), options, **worker.SETTINGS)
    for step in range(steps):
        step_with_mean(trainer, [worker.batch_of(step, rank) for rank in range(WORKERS)])
    return worker.digest(trainer)


def train_together(processes, name, transports, steps, wanted):
    for process, transport in zip(processes, transports, strict=True):
        process.pipe.send((name, transport, steps))
    for process in processes:
        process.expect(wanted)


def test_four_processes_end_as_one_given_their_mean(client, device, processes):
    wanted = alone(client, device, 6)
    for name, transports in {"map": ["map"] * 4, "send": ["send"] * 4, "mixed": MIXED}.items():
        train_together(processes, name, transports, 6, wanted)


def test_the_round_of_a_worker_that_died_is_redone_with_its_rerun(client, device, processes):
    train_together(processes, "run", MIXED, 2, alone(client, device, 2))
    processes[2].kill()
    for rank in (0, 1, 3):
        processes[rank].pipe.send(("run", MIXED[rank], 5))
    for rank in (0, 1, 3):
        processes[rank].expect([2])
    assert client.optimizer("run").steps == 2

    processes[2] = Process(client, device, 2)
    processes[2].pipe.send(("run", MIXED[2], 5))
    wanted = alone(client, device, 5)
    for process in processes:
        process.expect(wanted)
