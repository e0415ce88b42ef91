"""What a run leaves behind: its folder, its checkpoints and the console, and how it is read back or resumed."""
