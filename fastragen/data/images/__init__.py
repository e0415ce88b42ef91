"""Images as data, without a model: in prompts, in a data set's cells, as tokens, and saved with episodes."""
