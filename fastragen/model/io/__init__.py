"""Weights in and out: loading, converting and saving models and their LoRA adapters."""
