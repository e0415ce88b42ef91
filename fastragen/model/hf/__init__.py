"""All that depends on the internals of transformers' models."""
