"""How prompts are written and replies are read: with tags, or in the model's own chat format."""
