"""What CUDA refuses of an operator, and which operators make the host wait."""

import torch

from tests.support.simulated.places import HOST, now, place_of, tensors_in

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_", "where", "_foreach_mul_"}
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "dot"}
_DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def check(operator, name, arguments, keywords, hosts, written):
    """Raise as CUDA would for an operator on the device's tensors. `hosts` are its inputs that lie on the host."""
    if hosts and name != "_has_compatible_shallow_copy_type":
        _check_hosts(operator, name, arguments, hosts, written)
    # `scaled_dot_product_attention` chooses an operator by the real device.
    is_for_cpu = name.endswith("_for_cpu") and now.function != "scaled_dot_product_attention"
    if is_for_cpu or "mkldnn" in operator.namespace + name:
        raise NotImplementedError(f"Could not run '{operator}' with arguments from the 'CUDA' backend")
    if name in _MATMULS and not arguments[0].is_floating_point():
        raise NotImplementedError(f'"{name}_cuda" not implemented for {arguments[0].dtype}')


def _check_hosts(operator, name, arguments, hosts, written):
    if name in _INDEXING and place_of(arguments[0]) != HOST:
        indices = set(map(id, tensors_in(arguments[1])))
        is_allowed = all(id(tensor) in indices or not tensor.ndim for tensor in hosts)
    else:
        takes_scalars = torch.Tag.pointwise in operator.tags or name in _TAKE_HOST_SCALARS
        is_allowed = takes_scalars and not any(tensor.ndim for tensor in hosts)
    if not is_allowed or any(place_of(tensor) == HOST for tensor in written):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda and cpu")


def reason_to_wait(operator, name, arguments, keywords, hosts):
    """Say why the host waits for the device in this operator, if it does."""
    if name in _INDEXING:
        indices = tensors_in(arguments[1])
        if any(index.dtype == torch.bool for index in indices):
            is_a_fill = len(indices) == 1 and name != "index" and [id(arguments[2])] == list(map(id, hosts))
            return None if is_a_fill else "a mask"
        return "an index or a value on the host" if hosts else None
    if name == "repeat_interleave":
        return None if keywords.get("output_size") is not None else name
    if name == "_grouped_mm":  # as in `_grouped_mm_cuda`
        has_kernel = arguments[0].dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
        return None if has_kernel else "the offsets of grouped_mm"
    return name if _DEPEND_ON_VALUES.intersection(operator.tags) else None
