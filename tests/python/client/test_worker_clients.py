"""The Python handle and numctl as workers of one optimizer. numctl steps through libnumd."""

from concurrent.futures import ThreadPoolExecutor

import numd
import numpy as np
import pytest


def test_the_handle_and_numctl_take_a_step_together(client, numctl):
    client.zeros("w", 2, "f32")
    client.put("w.grad.1", [3.0, 6.0])
    numctl("optimizer", "define", "run", "sgd", "w", "lr=1", "workers=2", "timeout=30")
    weights = np.empty(2, np.float32)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(numctl, "step", "run", "worker=1")
        result = client.optimizer("run").step({"w": [3, 2]}, worker=0, into={"w": weights})
    assert result == numd.StepResult(1, True, 5)
    assert other.result().stdout == "step 1, grad_norm 5\n"
    assert weights.tolist() == [-3, -4]


def test_both_say_who_is_missing(client, numctl):
    client.zeros("w", 2, "f32")
    client.zeros("w.grad.1", 2)
    optimizer = client.define_optimizer("run", "sgd", ["w"], workers=3, timeout=0.01)
    with pytest.raises(numd.WorkersMissing) as raised:
        optimizer.step(worker=1)
    assert raised.value.missing == [0, 2]
    said = numctl("step", "run", "worker=1", status=1).stderr
    assert "starting with worker 0" in said and "workers_missing" in said
