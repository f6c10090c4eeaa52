"""A run's modules: their parameters and flags, under names that have no wrapper's prefix."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .tree import is_sharded, local

Flags = dict[str, dict[str, bool]]
"""For each attribute, its value by the name of the module or parameter that has it."""

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class Survey:
    """What some modules consist of, at one moment. Each name starts with `PART/`."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.params: dict[str, Tensor] = {}
        self.modules: dict[str, nn.Module] = {}
        """By the prefix of their parameters' names."""
        self._wrappers: list[tuple[str, str]] = []
        """The prefix of each wrapper, and the longer one that it gives its module; outer first."""
        for part, root in roots.items():
            self._visit(root, f"{part}/")

    def _visit(self, module: nn.Module, prefix: str) -> None:
        self.modules[prefix] = module
        for name, param in module._parameters.items():
            if param is not None:
                self.params[prefix + name] = param
        for name, child in module._modules.items():
            if child is None:
                continue
            parallel = name == "module" and isinstance(
                module, DistributedDataParallel | nn.DataParallel
            )
            if parallel or name in _WRAPPED:
                self._wrappers.append((prefix, f"{prefix}{name}."))
                self._visit(child, prefix)
            else:
                self._visit(child, f"{prefix}{name}.")

    def unwrapped(self, part: str, key: str) -> str:
        """A key of the part's state_dict, as it would be without wrappers."""
        if not self._wrappers:
            return key
        name = f"{part}/{key}"
        for outer, inner in self._wrappers:
            if name.startswith(inner):
                name = outer + name[len(inner) :]
        return name[len(part) + 1 :]

    def buffer_home(self, name: str) -> tuple[dict[str, Tensor | None], str] | None:
        """The dict that holds a buffer, and its key there. The buffer itself may still be None."""
        cut = max(name.rfind("."), name.find("/")) + 1
        module, attribute = self.modules.get(name[:cut]), name[cut:]
        if module is None or attribute not in module._buffers:
            return None
        return module._buffers, attribute

    def flags(self) -> Flags:
        return {
            attribute: {name: getattr(holder, attribute) for name, holder in holders.items()}
            for attribute, holders in self._flag_holders().items()
        }

    def set_flags(self, flags: Flags) -> None:
        for attribute, holders in self._flag_holders().items():
            for name, value in flags[attribute].items():
                if name in holders and getattr(holders[name], attribute) != value:
                    setattr(holders[name], attribute, value)

    def _flag_holders(self) -> dict[str, Mapping[str, Any]]:
        return {"training": self.modules, "requires_grad": self.params}

    def gradients(self) -> dict[str, Tensor]:
        """A tied parameter's goes by its first name."""
        having = {id(p): name for name, p in reversed(self.params.items()) if p.grad is not None}
        return {name: self.params[name].grad for name in having.values()}  # type: ignore[misc]

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Copies them, into any that exist: DDP or a CUDA graph may go on using that memory."""
        given = {id(self.params[name]): grad for name, grad in gradients.items()}
        for param in self.params.values():
            saved, grad = given.get(id(param)), param.grad
            if saved is None:
                param.grad = None
            elif saved.is_sparse:
                param.grad = saved.to(param.device)
            else:
                if grad is None or grad.is_sparse or _kind(grad) != _kind(saved):
                    like = saved if is_sharded(saved) else param
                    grad = param.grad = torch.empty_like(like, dtype=saved.dtype)
                local(grad).copy_(local(saved))

    def load(self, part: str, root: nn.Module, state: Mapping[str, Any]) -> None:
        for key, saved in state.items():
            if isinstance(saved, Tensor) and (home := self.buffer_home(f"{part}/{key}")):
                buffers, name = home
                # load_state_dict would refuse a buffer that training has filled in or resized.
                if (buffer := buffers[name]) is None or _kind(buffer) != _kind(saved):
                    buffers[name] = saved.clone()
        live = root.state_dict()
        wrapped: Any = OrderedDict((key, state[self.unwrapped(part, key)]) for key in live)
        wrapped._metadata = getattr(live, "_metadata", None)
        root.load_state_dict(wrapped)


def _kind(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, is_sharded(tensor) and tensor.placements


def fully_sharded_in(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if hasattr(type(module), "_get_fsdp_state")]


def holds_unreduced_gradients(fully_sharded: Any) -> bool:
    """FSDP2 keeps the gradients of unsynchronized passes where .grad does not show them."""
    state, held = fully_sharded._get_fsdp_state(), []
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        held.append(group._partial_reduce_output)
        for param in group.fsdp_params:
            held.append(param.unsharded_accumulated_grad)
            held.append(getattr(getattr(param, "_unsharded_param", None), "grad", None))
    return any(each is not None for each in held)
