"""What a pass's layout must provide for recurrent layers. Each branch starts from its parent's last state.

A layer mixes tokens in up to two ways, each with a state of its own:

    a short convolution  the inputs of the last few tokens
    a linear recurrence  a matrix for each head, as in Gated DeltaNet and Mamba2

A pass's layout knows where the states rest between passes: in a trunk, or in an engine's cache.
"""

from typing import NamedTuple, Protocol

from torch import Tensor, nn


class Steps(NamedTuple):
    """A linear recurrence's inputs. Each token fades the state, adds key × value to it, and reads it with its query.

    With `rate` this is the gated delta rule. What is added is then that share of the difference between the value and
    what the state already holds for the key. Keys are scaled to a length of 1, and queries to one of 1 / √size.
    """

    query: Tensor  # [tokens, heads, key size]
    key: Tensor
    value: Tensor  # [tokens, heads, value size]
    log_decay: Tensor  # [tokens, heads]
    rate: Tensor | None = None

    @property
    def state_shape(self) -> tuple[int, ...]:
        return *self.key.shape[1:], self.value.shape[2]


class Recurrence(Protocol):
    """Mixes the tokens of one forward pass, each with its ancestors alone."""

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, channels] in and out. `weight` is [channels, width], and its last column is for the token itself."""

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        """Return what each query reads, as [tokens, heads, value size]."""
