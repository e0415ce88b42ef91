"""Drop-in replacements for other trainers' functions, with their signatures and results."""
