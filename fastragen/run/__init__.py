"""What a run writes: its folder and the console."""
