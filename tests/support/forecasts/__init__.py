"""Random sales histories, and their reports in plain Python. Nothing here imports the product."""
