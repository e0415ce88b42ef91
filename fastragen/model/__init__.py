"""A causal LM: loading, sharding and saving it, and scoring forests of token sequences with it."""
