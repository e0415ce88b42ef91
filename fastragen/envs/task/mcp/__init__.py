"""MCP servers as `env.tools`. Only `server.py` and `transports.py` need the SDK."""
