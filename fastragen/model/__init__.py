"""Loading a causal LM, and scoring forests of token sequences with it."""
