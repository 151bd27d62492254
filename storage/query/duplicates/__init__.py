"""Finds duplicate customers and contacts by scanning columns. It stores nothing."""
