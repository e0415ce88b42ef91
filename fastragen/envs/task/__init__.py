"""What a task is: its protocol, how a config names one, and its rewards, tools, data and splits."""
