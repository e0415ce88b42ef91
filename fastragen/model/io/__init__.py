"""Weights in and out: loading and saving models and their LoRA adapters."""
