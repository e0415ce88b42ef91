"""The update: from kept episodes to optimizer steps, for the policy and its critic."""
