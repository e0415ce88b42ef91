"""The built-in engine, which batches continuously over the trainer's own model."""
