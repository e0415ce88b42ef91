"""The built-in tasks, adapters for other people's, and in task/ what any task is. Nothing here imports torch."""
