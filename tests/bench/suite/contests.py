"""Sets numd and its peers to work on one problem, and checks that they agree."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import forms
from .interfaces import Daemon, Interface, Side, stepper
from .problems import Call, Step, Tensors
from .timing import Work


class Disagreement(Exception):
    """numd's result is not its peer's."""


@dataclass(frozen=True)
class Contest:
    """Every side but those of LAPACK has run, and so is warm."""

    ours: Work
    peers: Mapping[str, Work]


@contextmanager
def contest(
    daemon: Daemon, kind: type[Interface], subject: str, problem: Call | Step
) -> Iterator[Contest]:
    """Afterwards, the daemon holds no buffers."""
    with ExitStack() as stack:
        stack.callback(delete_buffers, daemon)
        interface = kind(daemon, stack)
        if isinstance(problem, Call):
            yield contest_of_calls(interface, subject, problem)
        else:
            yield contest_of_steps(interface, subject, problem)


def delete_buffers(daemon: Daemon) -> None:
    for buffer in daemon.client.buffers():
        daemon.client.delete(buffer)


def contest_of_calls(interface: Interface, op: str, call: Call) -> Contest:
    sent = {key: x for key, x in call.inputs.items() if key not in call.kept}
    kept = {key: call.inputs[key] for key in call.kept}
    buffers = {key: interface.client.put(f"in.{key}", x) for key, x in kept.items()}
    ours = interface.call(op, sent, buffers, call)
    result = ours.run()
    for name, wanted in call.peer(**call.inputs).items():
        check(name, [ours.read(result, name)], [wanted], call.tolerance)

    fetch = interface.peer_inputs(sent)
    peers = {call.library: lambda: interface.peer_outputs(call.peer(**fetch(), **kept))}
    if interface.has_arrays and call.lapack:
        arrays = forms.to_arrays(sent)
        peers |= {name: partial(function, **arrays) for name, function in call.lapack.items()}
    return Contest(ours.run, peers)


def contest_of_steps(interface: Interface, algorithm: str, step: Step) -> Contest:
    params = {name: param.clone() for name, param in step.params.items()}
    optimizer = step.peer(list(params.values()))
    theirs = Side(stepper(optimizer, params, interface.peer_inputs(step.grads)))
    ours = interface.step(algorithm, step)
    our_changes, their_changes = (changes(side, step) for side in (ours, theirs))
    wanted = [step.narrow(change, step.grads[name]) for name, change in their_changes.items()]
    check("the step", our_changes.values(), wanted, step.tolerance)
    for _ in range(step.checked_steps, step.window):
        ours.run()
    return Contest(ours.run, {step.library: theirs.run})


def changes(side: Side, step: Step) -> Tensors:
    for _ in range(step.checked_steps):
        result = side.run()
    return {
        name: torch.as_tensor(side.read(result, name), device=start.device) - start
        for name, start in step.params.items()
    }


def check(what: str, ours: Iterable[Any], theirs: Iterable[torch.Tensor], tolerance: float) -> None:
    """Each side's tensors are compared as one vector. NaN never passes."""
    wanted = torch.cat([x.flatten() for x in theirs]).double()
    got = torch.cat([torch.as_tensor(x, device=wanted.device).flatten() for x in ours]).double()
    if len(got) != len(wanted):
        raise Disagreement(f"{what} has {len(got)} elements, and the peer's has {len(wanted)}")
    error, size = (got - wanted).norm().item(), wanted.norm().item()
    if not error <= tolerance * size:
        raise Disagreement(f"{what} is {error:.3g} from the peer's, whose norm is {size:.3g}")
