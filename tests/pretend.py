"""A second device on any machine, so that a tensor left on the CPU fails as it would beside a GPU's.

Its tensors are the CPU's, known by their storage. Python is told that they are on `DEVICE`.
"""

import inspect
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from everlearn.models import devices

DEVICE = torch.device("cpu", 1)
aten = torch.ops.aten
# As on CUDA, these take the CPU's indices, and any operation takes its single numbers.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
_TARGETS = {torch.Tensor.to: None, torch.Tensor.cpu: torch.device("cpu")}


def _tensors_in(values):
    """This runs twice for every operation, and torch's own `tree_leaves` takes longer than most operations do."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _tensors_in(value)
    return tensors


class Pretence:
    def __init__(self):
        self.storages = weakref.WeakSet()
        self.waits = []
        """Where the CPU has had to wait for a value of the device's."""

    def holds(self, value):
        return isinstance(value, torch.Tensor) and value.untyped_storage() in self.storages

    def place(self, values, there=True):
        for tensor in _tensors_in([values]):
            (self.storages.add if there else self.storages.discard)(tensor.untyped_storage())
        return values

    def wait(self):
        """Record the innermost line outside torch and this file."""
        frame = inspect.currentframe()
        while frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename:
            if frame.f_code.co_name == "clip_grad_norm_":  # it asks C++ for the device, and is told the CPU
                return
            frame = frame.f_back
        self.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")


class _Operations(TorchDispatchMode):
    """Below autograd, so it sees the backward pass too."""

    def __init__(self, state):
        super().__init__()
        self.state = state

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        state, name, kwargs = self.state, function.overloadpacket, kwargs or {}
        tensors = _tensors_in((*args, *kwargs.values()))
        there = [*map(state.holds, tensors)]
        if name is aten.copy_:
            if there == [False, True]:
                state.wait()
            return function(*args, **kwargs)
        exempt = [*args[1]] if name in _INDEXING and there[0] else []
        left = [one for one, held in zip(tensors, there, strict=True) if not held and one.ndim and one.numel()]
        if any(there) and any(all(one is not other for other in exempt) for one in left):
            raise RuntimeError(f"Expected all tensors of {name} to be on one device.")
        masked = name in _INDEXING and any(state.holds(one) and one.dtype == torch.bool for one in args[1])
        if any(there) and (name in _WAITING or masked):
            state.wait()
        result = function(*args, **kwargs)
        return state.place(result) if any(there) else result


class _Calls(TorchFunctionMode):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def __torch_function__(self, function, types, args=(), kwargs=None):
        state, kwargs, held = self.state, dict(kwargs or {}), bool(args) and self.state.holds(args[0])
        if held and function == torch.Tensor.device.__get__:
            return DEVICE
        if held and function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise TypeError("Cannot convert the device's tensor to numpy.")
        if held and function is torch.Tensor.tolist:
            state.wait()
        if function in _TARGETS:
            return self._moved(function, held, args, kwargs)
        if (device := kwargs.get("device")) is None or torch.device(device).type != "cpu":
            return function(*args, **kwargs)
        made = function(*args, **kwargs | {"device": "cpu"})
        return (
            self._copied(made, held, device == DEVICE)
            if args and made is args[0]
            else state.place(made, device == DEVICE)
        )

    def _moved(self, function, held, args, kwargs):
        given = [*args[1:2], *(kwargs[key] for key in ("device",) if key in kwargs), _TARGETS[function]]
        target = next((one for one in given if isinstance(one, torch.Tensor | torch.device | str)), None)
        there = (
            held
            if target is None
            else self.state.holds(target)
            if isinstance(target, torch.Tensor)
            else str(target) == str(DEVICE)
        )
        plain = [torch.device("cpu") if isinstance(one, torch.device) and one == DEVICE else one for one in args]
        kwargs |= {"device": "cpu"} if str(kwargs.get("device")) == str(DEVICE) else {}
        return self._copied(function(*plain, **kwargs), held, there)

    def _copied(self, tensor, held, there):
        if held and not there:
            self.state.wait()
        return tensor if held == there else _Move.apply(tensor, self.state, there)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, state, there):
        ctx.back = state, not there
        return state.place(tensor.clone(), there)

    @staticmethod
    def backward(ctx, gradient):
        state, there = ctx.back
        return state.place(gradient.clone(), there), None, None


@contextmanager
def second_device():
    """Whatever is loaded in the block goes to `DEVICE`."""
    state = Pretence()
    with pytest.MonkeyPatch.context() as patch, _Calls(state), _Operations(state):
        patch.setattr(devices, "choose_device", lambda name: DEVICE)
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
        yield state
