"""The daemon's memory as torch tensors: a descriptor becomes a slab, a part of it a tensor."""

from contextlib import ExitStack

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from .._mapping import Window, map_cuda, map_host, undo_when_collected


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under another storage, for the trainer to have.

    share_memory_() moves a storage with every tensor on it, and ours must stay with the daemon.
    """
    return from_dlpack(to_dlpack(tensor.view(-1))).view(tensor.shape)


class Slab:
    """A mapping that lasts as long as any tensor on it. The caller keeps the descriptor.

    It takes over what is in `lasting`, and closes that after the memory is unmapped.
    """

    def __init__(
        self, descriptor: int, size: int, device: torch.device, lasting: ExitStack
    ) -> None:
        self.device = device
        self.size = size
        with lasting.pop_all() as undo:
            if device.type == "cuda":
                self.address = map_cuda(descriptor, size, device.index, undo)
                undo.callback(torch.cuda.synchronize, device)  # kernels may still be using it
            else:
                self.address = map_host(descriptor, size, undo)
            undo_when_collected(self, undo)

    def tensor(self, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        """Part of the slab, with a storage of its own, which is what safetensors can save."""
        size = shape.numel() * dtype.itemsize
        if not 0 <= offset <= self.size - size:
            raise OSError(f"{size} bytes at {offset} lie outside a slab of {self.size}")
        window = Window(self, self.address + offset, size, on_gpu=self.device.type == "cuda")
        if self.device.type == "cuda":
            raw = torch.as_tensor(window, device=self.device)
        else:
            raw = torch.from_numpy(np.asarray(window))
        return raw.view(dtype).view(shape)
