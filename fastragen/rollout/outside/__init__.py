"""Evaluate a model behind an OpenAI-compatible chat API, whose replies are text and have no token ids."""
