"""What the loop does in each step: reinforce a batch of rollouts, or imitate demonstrations."""
