"""Where a tensor lies. All are CPU tensors, and a mark on the storage says which of them count as the GPU's.

The functions here read attributes of tensors, so call them with `__torch_function__` turned off.
"""

import threading
from contextlib import contextmanager

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

HOST = "cpu"
GPU = "cuda"
EITHER = "either"  # made from nothing by autograd's C++ code, which cannot be asked for which device it meant
WRAPPERS = DTensor, AsyncCollectiveTensor
_PLAIN = torch.Tensor, torch.nn.Parameter


class _ThreadState(threading.local):
    ambient = HOST  # where a tensor goes that an operator makes from nothing
    target = None  # where the caller asked for the result
    function = ""  # the name of the function that the caller called
    is_bare = False
    stream = None  # None for the default one
    graph = None  # that is being captured


now = _ThreadState()


@contextmanager
def setting(**values):
    """Change this thread's state for the length of the block."""
    before = {name: getattr(now, name) for name in values}
    vars(now).update(values)
    try:
        yield
    finally:
        vars(now).update(before)


@contextmanager
def bare():
    """Inside, there is only the CPU: nothing is checked, counted or marked."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with setting(is_bare=True), _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def storage_of(tensor):
    """Return the storage that holds a tensor's values, or None for a meta or fake tensor."""
    while isinstance(tensor, WRAPPERS):
        tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor.elem
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if type(tensor) in _PLAIN and not tensor.is_meta and torch._C._has_storage(tensor):
        return tensor.untyped_storage()
    return None


def place_of(tensor):
    """Return HOST, GPU or EITHER, or None for a tensor without values."""
    storage = storage_of(tensor)
    return None if storage is None else getattr(storage, "place", HOST)


def joint_place(places, default=HOST):
    """Return where the result of inputs in these places goes."""
    return next((place for place in (GPU, EITHER, HOST) if place in places), default)


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pinned", False)


def tensors_in(tree):
    """List the tensors in nested lists, tuples and dicts."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    found = []
    for branch in tree if isinstance(tree, list | tuple) else ():
        if isinstance(branch, torch.Tensor):
            found.append(branch)
        elif isinstance(branch, list | tuple | dict):
            found += tensors_in(branch)
    return found


def replaced(tree, kind, function):
    """Return nested lists, tuples and dicts, with `function` applied to each leaf of this kind."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) is dict:
        return {key: replaced(branch, kind, function) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replaced(branch, kind, function) for branch in tree)
    return tree
