"""Inference engines: token ids in, and token ids with their log-probs out."""
