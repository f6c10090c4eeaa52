"""Five steps, an export, a restart, an import and five more equal ten steps, bit for bit."""

import itertools

import safetensors.torch
import torch
from drawing import draw

ALGORITHMS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.1}),
    ("adam", {"amsgrad": True, "percentile_clipping": 5}),
    ("adamw", {}),
    ("adamw", {"master": False, "skip_zeros": True}),
    ("rmsprop", {"centered": True, "momentum": 0.5}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("lion", {}),
    ("lamb", {"max_unorm": 0.1}),
    ("lars", {"momentum": 0.9}),
    ("ademamix", {"t_alpha": 8, "t_beta3": 8}),
]
CASES = list(itertools.product(ALGORITHMS, ["fp32", "blockwise8", "static8"], [False, True]))

# "small" keeps f32 state, and "late" takes its first step after the restart.
PARAMS = {
    "f32": (torch.float32, (3, 201)),
    "f16": (torch.float16, (513,)),
    "bf16": (torch.bfloat16, (700,)),
    "small": (torch.float32, (7,)),
    "late": (torch.bfloat16, (300,)),
}


def take_steps(optimizer, count):
    for number in range(optimizer.steps + 1, optimizer.steps + count + 1):
        grads = {f"{optimizer.name}/{name}": grad for name, grad in draw(PARAMS, number).items()}
        if number <= 6:
            del grads[f"{optimizer.name}/late"]
        optimizer.step(grads)


def define(client, name, case):
    (algorithm, options), state, paged = case
    params = list(client.put_many(draw(PARAMS, 0), prefix=f"{name}/").values())
    groups = [{"params": params[:2], "weight_decay": 0.1 / 3}, {"params": params[2:]}]
    settings = {"lr": 0.1 / 7, "state": state, "paged": paged, "min_8bit_size": 256, **options}
    return client.define_optimizer(name, algorithm, groups=groups, **settings)


def contents(optimizer):
    """The bytes of each tensor in its file, as the stock library reads it."""
    tensors = safetensors.torch.load(optimizer.export_state(params=True))
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    return {
        key.partition("/")[2]: tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        for key, tensor in tensors.items()
    }


def differing(first, second):
    return sorted(key for key in first | second if first.get(key) != second.get(key))


def test_every_kind_of_state_resumes_exactly(start_daemon, tmp_path):
    daemon = start_daemon()
    client = daemon.client()
    uninterrupted = []
    for i, case in enumerate(CASES):
        optimizer = define(client, f"run{i}", case)
        take_steps(optimizer, 5)
        optimizer.export_state(tmp_path / optimizer.name, params=True)
        take_steps(optimizer, 5)
        uninterrupted.append(({**optimizer.describe(), "id": None}, contents(optimizer)))

    daemon.restart()
    client.accept_restart()
    assert client.optimizers() == client.buffers() == []

    faults = {}
    for i, (description, expected) in enumerate(uninterrupted):
        optimizer = client.import_optimizer(f"run{i}", tmp_path / f"run{i}")
        take_steps(optimizer, 5)
        faults[f"{CASES[i]} resumed"] = differing(contents(optimizer), expected)
        faults[f"{CASES[i]} described"] = differing(
            {**optimizer.describe(), "id": None}, description
        )
        if description["paged"]:
            faults[f"{CASES[i]} beside unpaged"] = differing(expected, uninterrupted[i - 1][1])
    assert {case: keys for case, keys in faults.items() if keys} == {}
