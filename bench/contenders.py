"""Every way to get log-probs, entropy and their gradients from a linear head: ours, the plain one and the peers'."""

import sys
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import torch

from fastragen_kernels import cross_scores, linear_logprobs, linear_loss
from tests.support import reference

HEAD_WIDTHS = {"Qwen2.5-0.5B": 896, "Qwen2.5-3B": 2048, "Qwen2.5-7B": 3584}
VOCAB = 151936  # the 7B model pads its own to 152,064
CELLS = 64


class Unavailable(Exception):
    pass


@dataclass
class Case:
    tokens: int
    width: int
    vocab: int
    dtype: torch.dtype
    device: str

    def __str__(self):
        return f"N={self.tokens} H={self.width} V={self.vocab} {str(self.dtype).removeprefix('torch.')} {self.device}"

    @cached_property
    def inputs(self):
        """Hidden states, weight, labels and advantages. The logits have a standard deviation of 3."""
        draw = partial(torch.randn, generator=torch.Generator(self.device).manual_seed(0), device=self.device)
        hidden, weight = draw(self.tokens, self.width), draw(self.vocab, self.width).mul_(3 / self.width**0.5)
        labels = (draw(self.tokens).abs() * 1e6).long() % self.vocab
        return hidden.to(self.dtype).requires_grad_(), weight.to(self.dtype).requires_grad_(), labels, draw(self.tokens)

    @cached_property
    def exact(self):
        """In float64, a block of rows at a time."""
        hidden, weight, labels, advantages = (x.detach().double() if x.is_floating_point() else x for x in self.inputs)
        hidden.requires_grad_(), weight.requires_grad_()
        parts = []
        for rows in torch.arange(self.tokens, device=self.device).split(512):
            outputs = reference.full_logits(hidden[rows], weight, labels[rows], dtype=torch.float64)
            token_loss(*outputs, advantages[rows]).sum().backward()
            parts.append(torch.stack(outputs).detach())
        logprobs, entropy = torch.cat(parts, 1)
        found = {"logprobs": logprobs, "entropy": entropy, "d_hidden": hidden.grad, "d_weight": weight.grad}
        return found | {"matrix": logprobs.new_zeros(CELLS).index_add(0, labels % CELLS, logprobs).view(8, -1)}


def token_loss(logprobs, entropy, advantages):
    return -advantages * logprobs - 0.01 * entropy


def peer(module, name):
    if module.startswith("verl.") and find_spec("verl") and not find_spec("ray"):
        # verl's packages import Ray and more, which its kernels do not use. So their `__init__` is not run.
        for package in ("verl", "verl.utils"):
            sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    try:
        return getattr(import_module(module), name)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from None


def _full_logits(hidden, weight, labels):
    logprobs = (hidden @ weight.T).float().log_softmax(-1)
    return logprobs.gather(1, labels[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)


def _trl(hidden, weight, labels):
    function = peer("trl.kernels", "ChunkedLogProbFunction")
    return function.apply(hidden, weight, None, labels, 1.0, 32768, None, 1.0, ("entropy",))[:2]


def _verl(hidden, weight, labels):
    return peer("verl.utils.experimental.torch_functional", "FusedLinearForPPO")()(hidden, weight, labels, 1.0)


def _verl_triton(hidden, weight, labels):
    if not hidden.is_cuda:
        raise Unavailable("it needs a GPU")
    function = peer("verl.utils.kernel.linear_cross_entropy", "linear_cross_entropy")
    return function(hidden, weight, labels, 1.0, "none", None)


def _liger(hidden, weight, labels):
    function = peer("liger_kernel.ops", "LigerFusedLinearScaledCrossEntropyFunction")
    losses, entropy = function.apply(hidden, weight, labels, 1.0, -100, 1, True)
    return -losses, entropy


PEERS = {"TRL": _trl, "verl": _verl, "verl, Triton": _verl_triton, "Liger": _liger}


def bare_matmuls(case, passes):
    """The matmuls alone, into buffers that already exist, which is the fastest way to call them."""
    hidden, weight = (tensor.detach() for tensor in case.inputs[:2])
    logits, d_hidden, d_weight = hidden.new_zeros(case.tokens, case.vocab), hidden.clone(), weight.clone()
    forward = partial(torch.mm, hidden, weight.T, out=logits)
    backward = partial(torch.mm, logits, weight, out=d_hidden), partial(torch.mm, logits.T, hidden, out=d_weight)

    def run():
        for product in (forward, forward, *backward)[:passes]:
            product()
        return {}

    return run


def _forward(function, case):
    return torch.no_grad()(lambda: dict(zip(("logprobs", "entropy"), function(*case.inputs[:3]), strict=True)))


def _gradients(case, loss, logprobs, entropy):
    d_hidden, d_weight = torch.autograd.grad(loss, case.inputs[:2])
    return {"logprobs": logprobs.detach(), "entropy": entropy.detach(), "d_hidden": d_hidden, "d_weight": d_weight}


def _four_passes(function, case):
    def run():
        outputs = function(*case.inputs[:3])
        return _gradients(case, token_loss(*outputs, case.inputs[3]).sum(), *outputs)

    return run


def _three_passes(backend, case):
    return lambda: _gradients(case, *linear_loss(*case.inputs[:3], token_loss, case.inputs[3:], backend=backend))


def _matrix(backend, case):
    arguments = *case.inputs[:3], case.inputs[2] % CELLS, (8, CELLS // 8)
    return torch.no_grad()(lambda: {"matrix": cross_scores(*arguments, backend=backend)})


def head_contenders(backend="auto"):
    """(direction, name, role, a function from a case to the call that is timed). The call returns its results."""
    ours = partial(linear_logprobs, backend=backend)
    for direction, wrap, bare, passes in (
        ("forward", _forward, "one bare pass", 1),
        ("forward and backward", _four_passes, "four bare passes", 4),
    ):
        yield direction, bare, "floor", partial(bare_matmuls, passes=passes)
        yield direction, "linear_logprobs", "ours", partial(wrap, ours)
        if passes == 1:
            yield direction, "cross_scores", "ours", partial(_matrix, backend)
        else:
            yield direction, "linear_loss", "ours", partial(_three_passes, backend)
        yield direction, "full logits", "plain", partial(wrap, _full_logits)
        for name, function in PEERS.items():
            yield direction, name, "peer", partial(wrap, function)
