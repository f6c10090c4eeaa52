"""The ways to reach the daemon. Each makes a call or a step from tensors in its callers' form.

A peer starts from the same form and ends in it. So beside NumPy arrays it copies to the device and
back, beside curl it parses and writes JSON, and beside numctl it reads and writes files.
"""

import json
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from harness import RawSocket, numd

from . import forms
from .libnumd import Library
from .problems import Call, Step, Tensors
from .timing import Work

OPTIMIZER = "bench"


@dataclass(frozen=True)
class Daemon:
    """A running daemon, with a kept connection for each interface that can keep one."""

    device: str
    client: numd.Client
    socket: RawSocket
    library: Library
    numctl: Path
    folder: Path


@contextmanager
def connect(url: str, build: Path) -> Iterator[Daemon]:
    """The files of curl and numctl are in memory, so that no disk is timed."""
    with ExitStack() as stack:
        client = stack.enter_context(numd.Client(url, client="default"))
        yield Daemon(
            client.info()["backend"],
            client,
            stack.enter_context(closing(RawSocket(url))),
            Library(build / "libnumd.so", url, stack),
            build / "numctl",
            Path(stack.enter_context(TemporaryDirectory(dir="/dev/shm"))),
        )


@dataclass(frozen=True)
class Side:
    """`run` is what is timed. `read` takes its result and a name, and gives that tensor."""

    run: Work
    read: Callable[[Any, str], Any] = lambda outputs, name: outputs[name]


class Interface(ABC):
    """One serves one problem. It leaves what must be freed afterwards on `stack`."""

    sizes = ("small", "medium", "large")
    has_arrays = False
    """Whether its callers hold arrays on the host, and so could use LAPACK instead."""

    def __init__(self, daemon: Daemon, stack: ExitStack) -> None:
        self.daemon, self.client, self.stack = daemon, daemon.client, stack

    @abstractmethod
    def call(self, op: str, sent: Tensors, kept: Mapping[str, numd.Buffer], call: Call) -> Side:
        """Calls the op on the tensors `sent`, and the buffers `kept`."""

    @abstractmethod
    def send_step(self, optimizer: numd.Optimizer, grads: Tensors) -> Work:
        """Steps the optimizer, whose weights stay in the daemon."""

    def step(self, algorithm: str, step: Step) -> Side:
        self.client.put_many(step.params)
        optimizer = self.client.define_optimizer(
            OPTIMIZER, algorithm, list(step.params), **step.settings
        )
        self.stack.callback(optimizer.delete)
        return Side(self.send_step(optimizer, step.grads), self.read_buffer)

    def peer_inputs(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Gives a function that brings the tensors to the device from the callers' form."""
        return lambda: tensors

    def peer_outputs(self, tensors: Tensors) -> Any:
        """Brings a peer's outputs to the callers' form."""
        return tensors

    def read_buffer(self, _: Any, name: str) -> Any:
        return self.client.get(name, widen=True)


class Resident(Interface):
    """Python, with the inputs and the outputs in buffers."""

    sizes = (*Interface.sizes, "huge")

    def call(self, op: str, sent: Tensors, kept: Mapping[str, numd.Buffer], call: Call) -> Side:
        buffers = {**kept, **{key: self.client.put(f"in.{key}", x) for key, x in sent.items()}}
        # Which outputs an op has depends on its arguments.
        store = {
            key: key for key in self.client.call(op, store="first", **buffers, **call.arguments)
        }
        self.client.delete("first")
        return Side(self.stored_call(op, buffers, call.arguments, store), self.read_buffer)

    def stored_call(self, op: str, buffers: Any, arguments: Any, store: dict[str, str]) -> Work:
        return partial(self.client.call, op, store=store, **buffers, **arguments)

    def send_step(self, optimizer: numd.Optimizer, grads: Tensors) -> Work:
        self.client.put_many({f"{name}.grad": grad for name, grad in grads.items()})
        return optimizer.step


class Socket(Resident):
    """The same as a ready-made request on a raw socket, the least that a caller can pay."""

    def stored_call(self, op: str, buffers: Any, arguments: Any, store: dict[str, str]) -> Work:
        return self.post(f"/v1/ops/{op}", {**references(buffers), **arguments, "store": store})

    def send_step(self, optimizer: numd.Optimizer, grads: Tensors) -> Work:
        super().send_step(optimizer, grads)
        return self.post(f"/v1/optimizers/{optimizer.name}/step", {})

    def post(self, target: str, body: object) -> Work:
        return partial(self.daemon.socket.exchange, self.daemon.socket.encode(target, body))


class Python(Interface):
    """Python, with inputs that travel with the call."""

    def hold(self, tensors: Tensors) -> Mapping[str, Any]:
        return tensors

    def call(self, op: str, sent: Tensors, kept: Mapping[str, numd.Buffer], call: Call) -> Side:
        return Side(partial(self.client.call, op, **self.hold(sent), **kept, **call.arguments))

    def send_step(self, optimizer: numd.Optimizer, grads: Tensors) -> Work:
        return partial(optimizer.step, self.hold(grads))


class Tensor(Python):
    """Python, with torch tensors on the daemon's device. Steps are those of numd.torch."""

    sizes = Resident.sizes

    def call(self, op: str, sent: Tensors, kept: Mapping[str, numd.Buffer], call: Call) -> Side:
        side = super().call(op, sent, kept, call)
        # An op without inputs returns NumPy arrays.
        return side if sent else Side(lambda: forms.from_arrays(side.run(), self.daemon.device))

    def step(self, algorithm: str, step: Step) -> Side:
        params = {name: param.clone() for name, param in step.params.items()}
        optimizer = step.kind(params.values(), client=self.client, name=OPTIMIZER, **step.settings)
        self.stack.callback(optimizer.discard)
        return Side(stepper(optimizer, params, lambda: step.grads))


class Numpy(Python):
    """Python, with NumPy arrays."""

    has_arrays = True

    def hold(self, tensors: Tensors) -> Mapping[str, Any]:
        return forms.to_arrays(tensors)

    def peer_inputs(self, tensors: Tensors) -> Callable[[], Tensors]:
        return partial(forms.from_arrays, self.hold(tensors), self.daemon.device)

    def peer_outputs(self, tensors: Tensors) -> Any:
        return self.hold(tensors)


class Libnumd(Numpy):
    """The C library, with arrays on the host. Only numd_call_run or numd_step_run is timed."""

    def call(self, op: str, sent: Tensors, kept: Mapping[str, numd.Buffer], call: Call) -> Side:
        library = self.daemon.library
        handle = library.make(self.stack, "call_new", "call_free", library.client, op.encode())
        self.lend(library.c.numd_call_tensor, handle, sent)
        for key, buffer in kept.items():
            library.c.numd_call_buffer(handle, key.encode(), buffer.name.encode())
        for key, value in call.arguments.items():
            library.c.numd_call_text(handle, key.encode(), forms.to_text(value).encode())
        return Side(
            lambda: library.check(library.c.numd_call_run(handle)),
            lambda _, name: library.output(handle, name),
        )

    def send_step(self, optimizer: numd.Optimizer, grads: Tensors) -> Work:
        library, name = self.daemon.library, optimizer.name.encode()
        owner = library.make(
            self.stack, "optimizer_attach", "optimizer_close", library.client, name
        )
        handle = library.make(self.stack, "step_new", "step_free", owner)
        self.lend(library.c.numd_step_tensor, handle, grads)
        return lambda: library.check(library.c.numd_step_run(handle, None))

    def lend(self, function: Any, handle: Any, tensors: Tensors) -> None:
        hosted = forms.from_arrays(self.hold(tensors), "cpu")
        self.stack.callback(hosted.clear)
        self.daemon.library.lend(function, handle, hosted)


class Curl(Interface):
    """A curl process for each call, with tensors as JSON."""

    sizes = ("small", "medium")

    def call(self, op: str, sent: Tensors, kept: Mapping[str, numd.Buffer], call: Call) -> Side:
        def read(reply: bytes, name: str) -> torch.Tensor:
            return torch.tensor(json.loads(reply)[name]["data"], dtype=torch.float64)

        body = {**forms.to_objects(sent), **references(kept), **call.arguments}
        return Side(self.post(f"/v1/ops/{op}", body), read)

    def send_step(self, optimizer: numd.Optimizer, grads: Tensors) -> Work:
        body = {"grads": forms.to_objects(grads)}
        return self.post(f"/v1/optimizers/{optimizer.name}/step", body)

    def post(self, target: str, body: object) -> Work:
        path = self.daemon.folder / "body.json"
        path.write_text(json.dumps(body))
        flags = ["--silent", "--fail-with-body", "--noproxy", "*", "--data-binary", f"@{path}"]
        return partial(run_program, "curl", *flags, self.client.url + target)

    def peer_inputs(self, tensors: Tensors) -> Callable[[], Tensors]:
        text = json.dumps(forms.to_objects(tensors))
        return partial(forms.from_json, text, tensors, self.daemon.device)

    def peer_outputs(self, tensors: Tensors) -> Any:
        return json.dumps(forms.to_objects(tensors))


class Numctl(Interface):
    """A numctl process for each call, with tensors in safetensors files."""

    def call(self, op: str, sent: Tensors, kept: Mapping[str, numd.Buffer], call: Call) -> Side:
        words = [f"{key}={self.write(key, {key: x})}" for key, x in sent.items()]
        words += [f"{key}=@{buffer.name}" for key, buffer in kept.items()]
        words += [f"{key}={forms.to_text(value)}" for key, value in call.arguments.items()]
        outputs = self.daemon.folder / "outputs.safetensors"
        return Side(
            self.command("call", op, *words, "-o", outputs),
            lambda _, name: forms.from_file(outputs)[name],
        )

    def send_step(self, optimizer: numd.Optimizer, grads: Tensors) -> Work:
        return self.command("step", optimizer.name, self.write("grads", grads))

    def command(self, *words: str | Path) -> Work:
        flags = ["--url", self.client.url, "--client", self.client.name]
        return partial(run_program, self.daemon.numctl, *flags, *words)

    def write(self, stem: str, tensors: Tensors) -> Path:
        return forms.to_file(tensors, self.daemon.folder / f"{stem}.safetensors")

    def peer_inputs(self, tensors: Tensors) -> Callable[[], Tensors]:
        return partial(forms.from_file, self.write("peer-inputs", tensors), self.daemon.device)

    def peer_outputs(self, tensors: Tensors) -> Any:
        return self.write("peer-outputs", tensors)


INTERFACES: Mapping[str, type[Interface]] = {
    kind.__name__.lower(): kind for kind in (Socket, Resident, Tensor, Numpy, Libnumd, Curl, Numctl)
}


def references(buffers: Mapping[str, numd.Buffer]) -> dict[str, Any]:
    return {key: {"buffer": buffer.name} for key, buffer in buffers.items()}


def run_program(*command: str | Path) -> bytes:
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr).decode().strip())
    return done.stdout


def stepper(optimizer: Any, params: Tensors, fetch_grads: Callable[[], Tensors]) -> Work:
    """Steps on gradients that lie where autograd would leave them, and returns the parameters."""

    def step() -> Tensors:
        for name, grad in fetch_grads().items():
            params[name].grad = grad
        optimizer.step()
        return params

    return step
