"""Attention over a forest, which reads keys and values where they lie."""
