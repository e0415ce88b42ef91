"""From tasks to scored episodes: where a batch comes from, who plays it, and what it earns."""
