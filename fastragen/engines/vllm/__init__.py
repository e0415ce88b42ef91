"""vLLM, colocated in the trainer's process."""
