"""Other libraries' environments, and servers, as tasks."""
