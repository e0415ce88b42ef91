"""The fused head: log-probs, losses and statistics without the full logits."""
