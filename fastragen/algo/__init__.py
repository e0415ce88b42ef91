"""The filter, advantages and losses: pure functions of tensors."""
