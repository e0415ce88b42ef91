"""A warm start, and the demonstrations that it imitates: an expert's, saved rollouts, or chat messages."""
