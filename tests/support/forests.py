"""Random trees of token sequences, for property tests."""

import random

from hypothesis import strategies as st

from fastragen_kernels.tree.forest import Target


@st.composite
def sequences(draw, lengths=(1, 2, 5, 12), most=10):
    """Each sequence goes on from some depth of an earlier one, or starts a tree, or repeats a part of one."""
    rng = random.Random(draw(st.integers(0, 2**16)))
    made = [rng.choices(range(384), k=1 + rng.choice(lengths))]
    for _ in range(draw(st.integers(0, most))):
        parent = rng.choice(made)
        depth = rng.choice([0, len(parent), len(parent), rng.randint(0, len(parent)), rng.randint(0, len(parent))])
        made.append(parent[:depth] + rng.choices(range(384), k=max(rng.choice([0, *lengths]), 2 - depth)))
    return made


def scored_throughout(token_sequences):
    return [Target(tokens, range(1, len(tokens))) for tokens in token_sequences]


def distinct_tokens(targets):
    """The contexts that lead to a scored token, counted the slow way."""
    return len({tuple(t.tokens[:end]) for t in targets if len(t.scored) for end in range(1, t.scored[-1] + 1)})


def random_parents(count, rng):
    """A few paths grow in turns, and now and then fork or start again, so the order is far from depth first."""
    tips, parents = [-1] * rng.choice([1, 3, 8]), []
    for token in range(count):
        tip = rng.randrange(len(tips))
        parents.append(tips[tip] if rng.random() < 0.85 else rng.randrange(-1, token))
        tips[tip] = token
    return parents
