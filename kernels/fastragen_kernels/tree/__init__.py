"""Attention over a forest of sequences, forward and backward."""
