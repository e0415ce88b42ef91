"""What depends on the internals of transformers' models: their parts, their layers' code and their checkpoints."""
