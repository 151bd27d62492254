"""The Model Context Protocol endpoint. Only `server` imports the optional `mcp` SDK."""
