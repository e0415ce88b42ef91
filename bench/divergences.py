"""Every way to get the divergence between two linear heads and its gradients: ours, and the peers'."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch

from bench.contenders import Case, bare_matmuls, peer
from fastragen_kernels import Teacher, linear_divergence
from tests.support.reference import full_divergence

_BETAS = {"forward": 0.0, "jsd": 0.5, "reverse": 1.0}  # as both peers name the kinds


@dataclass
class Pair:
    """A student, and a teacher of the same width whose logits are as far from it as they are spread."""

    student: Case
    kind: str

    @cached_property
    def heads(self):
        hidden, weight = self.student.inputs[:2]
        return hidden, weight, (hidden.detach() + hidden.detach().roll(1, 0)) / 2**0.5, weight.detach().clone()

    @cached_property
    def exact(self):
        """In float64, a block of rows at a time."""
        hidden, weight, *teacher = (own.detach().double() for own in self.heads)
        hidden.requires_grad_(), weight.requires_grad_()
        for rows in torch.arange(len(hidden), device=hidden.device).split(128):
            own = Teacher(teacher[0][rows], teacher[1], self.kind)
            (full_divergence(hidden[rows], weight, own).sum() / len(hidden)).backward()
        return {"d_hidden": hidden.grad, "d_weight": weight.grad}


def _ours(backend, pair):
    weights = pair.heads[0].new_full(pair.heads[0].shape[:1], 1 / pair.student.tokens, dtype=torch.float32)
    return linear_divergence(*pair.heads, weights, pair.kind, backend=backend)[0]


def _trl(pair):
    function = peer("trl.kernels.chunked_divergence", "ChunkedDivergenceFunction")
    return function.apply(*pair.heads[:2], None, *pair.heads[2:], None, _BETAS[pair.kind])[0].mean()


def _liger(pair):
    options = {"beta": _BETAS[pair.kind], "compiled": pair.heads[0].is_cuda}
    loss = peer("liger_kernel.chunked_loss", "LigerFusedLinearJSDLoss")(0.0, 1.0, **options)
    return loss(*pair.heads, pair.student.inputs[2])


def _both_ways(mean_of, pair):
    return lambda: dict(zip(("d_hidden", "d_weight"), torch.autograd.grad(mean_of(pair), pair.heads[:2]), strict=True))


def divergence_contenders(backend="auto"):
    """(name, role, a function from a pair to the call that is timed). The call returns its results."""
    yield "four bare passes", "floor", lambda pair: bare_matmuls(pair.student, 4)
    yield "linear_divergence", "ours", partial(_both_ways, partial(_ours, backend))
    yield "TRL", "peer", partial(_both_ways, _trl)
    yield "Liger", "peer", partial(_both_ways, _liger)
