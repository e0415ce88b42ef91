"""Run PyTorch's operators and Triton's kernels as the device would: checked, counted, on a stream or into a graph."""

from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch._C import DispatchKey
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated import rules, streams
from tests.support.simulated.activity import activity, count_wait
from tests.support.simulated.cuda_operators import IMPLEMENTATIONS
from tests.support.simulated.functions import watching_functions
from tests.support.simulated.places import (
    GPU,
    HOST,
    WRAPPERS,
    bare,
    is_pinned,
    joint_place,
    now,
    place_of,
    storage_of,
    tensors_in,
)

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class _Traits(NamedTuple):
    name: str
    is_view: bool
    is_composite: bool  # of other operators. Autograd takes these apart, except inside a custom operator.
    written: tuple[tuple[int, str], ...]  # the positions and names of the arguments that it changes


@cache
def _traits_of(operator):
    name = operator.overloadpacket.__name__
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or name == "_unsafe_view"
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_composite = operator.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    arguments = enumerate(operator._schema.arguments)
    written = tuple((position, argument.name) for position, argument in arguments if argument.is_write)
    return _Traits(name, is_view, is_composite, written)


class _Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, so no operator has to pay for turning Dynamo off."""
        return False

    def __torch_dispatch__(self, operator, kinds, arguments=(), keywords=None):
        keywords = keywords or {}
        if any(kind in WRAPPERS for kind in kinds):
            return NotImplemented  # it comes back as operators on the tensors inside
        traits = _traits_of(operator)
        if traits.is_composite:
            with watching_operators():
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)
        if operator.namespace != "aten" and operator.name() in OPDEFS:
            with watching_operators(), watching_functions():
                return OPDEFS[operator.name()]._init_fn(*arguments, **keywords)
        with torch._C.DisableTorchFunction():
            if traits.is_view:
                return operator(*arguments, **keywords)
            return _dispatch(operator, traits, arguments, keywords)


@contextmanager
def watching_operators():
    # Not `with mode`, which also sets flags for the whole process, and so cannot be used by several threads.
    torch._C._push_on_torch_dispatch_stack(_Operators())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _dispatch(operator, traits, arguments, keywords):
    name = traits.name
    inputs = tensors_in((arguments, keywords))
    places = [place_of(tensor) for tensor in inputs]
    place = now.target or joint_place(places, now.ambient)
    if name == "_to_copy" and {place, places[0]} == {HOST, GPU}:
        return _moved(arguments[0], place, **keywords)
    if name == "copy_" and set(places) == {HOST, GPU}:
        return _copy(*arguments, **keywords)
    hosts = [tensor for tensor, found in zip(inputs, places, strict=True) if found == HOST]
    if name.endswith("_like") or name.startswith("new_"):  # these take only sizes from their input
        inputs = hosts = []
    streams.check_host_reads(hosts)
    if None in places or (place != GPU and GPU not in map(place_of, inputs)):
        return _placed(operator(*arguments, **keywords), inputs, place)

    written = tensors_in([arguments[at] if at < len(arguments) else keywords.get(key) for at, key in traits.written])
    rules.check(operator, name, arguments, keywords, hosts, written)
    activity.operators[name] += 1
    function = bare()(IMPLEMENTATIONS[operator]) if operator in IMPLEMENTATIONS else operator
    if now.graph is not None:
        if reason := rules.reason_to_wait(operator, name, arguments, keywords, hosts):
            count_wait(reason)
        return _record(operator, name, function, arguments, keywords, written)
    result = _placed(function(*arguments, **keywords), inputs, GPU)
    if name in _ALLOCATORS:
        if result.is_floating_point():  # a caching allocator hands out old contents, and not zeros
            result.fill_(torch.nan)
        return result
    _launch(name, inputs, written or tensors_in(result))
    if reason := rules.reason_to_wait(operator, name, arguments, keywords, hosts):
        streams.wait(reason)
    return result


def _placed(result, inputs, place):
    """Mark the new tensors in an operator's result."""
    if place != HOST:
        known = [storage_of(tensor) for tensor in inputs]
        for storage in map(storage_of, tensors_in(result)):
            if storage is not None and not any(storage is other for other in known):
                storage.place = place
    return result


def _launch(name, used, written):
    streams.launch(name, map(storage_of, used), map(storage_of, written))


def _moved(source, place, dtype=None, non_blocking=False, memory_format=None, **_):
    result = torch.empty_like(source, dtype=dtype, memory_format=memory_format or torch.preserve_format)
    storage_of(result).place = place
    storage_of(result).pinned = place == HOST and non_blocking
    if now.graph is not None:
        now.graph.own(result.copy_(source))
    return _copy(result, source, non_blocking)


def _copy(target, source, non_blocking=False):
    activity.operators["download" if place_of(target) == HOST else "upload"] += 1
    if now.graph is None:
        streams.transfer(target, source, non_blocking)
    elif non_blocking and (is_pinned(target) or is_pinned(source)):
        now.graph.record("copy_", streams.transfer, target, source, True)
    else:
        count_wait("a copy that blocks, or of memory that is not pinned")
    return target


def _record(operator, name, function, arguments, keywords, written):
    """Add an operator to the graph. It also runs, to give its results their sizes, but changes only the graph's own."""
    if written:
        now.graph.record(name, partial(_replay, name, function), arguments, keywords, written, [])
        if all(map(now.graph.owns, written)):
            return function(*arguments, **keywords)
        count = len(operator._schema.returns)
        return None if not count else written[0] if count == 1 else tuple(written)
    result = _placed(function(*arguments, **keywords), [], GPU)
    for tensor in tensors_in(result):
        now.graph.own(tensor)
    if name in _ALLOCATORS:
        result.zero_()  # a kernel that would fill it does not run, and later operators may take it as an index
    else:
        now.graph.record(name, partial(_replay, name, function), arguments, keywords, [], tensors_in(result))
    return result


def _replay(name, function, arguments, keywords, written, results):
    _launch(name, tensors_in((arguments, keywords)), written + results)
    for target, values in zip(results, tensors_in(function(*arguments, **keywords)), strict=False):
        target.copy_(values)


def triton_launcher(interpret):
    """Return what takes the place of `interpret`, the `run` method of Triton's interpreted kernels."""

    def run(kernel, arguments, keywords):
        name = kernel.fn.__name__
        tensors = _pointers(arguments, keywords)
        # Which arguments a kernel writes is not known. Those that nothing has written yet must be among them.
        _launch(name, tensors, [tensor for tensor in tensors if not hasattr(storage_of(tensor), "last_write")])
        return interpret(kernel, *arguments, **keywords)

    def launch(kernel, *arguments, **keywords):
        if now.is_bare:
            return interpret(kernel, *arguments, **keywords)
        name = kernel.fn.__name__
        with bare():
            for tensor in _pointers(arguments, keywords):
                if place_of(tensor) == HOST and tensor.numel() and not is_pinned(tensor):
                    raise ValueError(f"Pointer argument of {name} cannot be accessed from Triton (cpu tensor?)")
            activity.kernels[name] += 1
            if now.graph is None:
                return run(kernel, arguments, keywords)
            return now.graph.record(name, partial(run, kernel), arguments, keywords)

    return launch


def _pointers(arguments, keywords):
    """A kernel's tensors, with those behind tensor descriptors."""
    return tensors_in([getattr(value, "base", value) for value in (*arguments, *keywords.values())])
