"""Summaries: calls, then rows, then text, HTML and data."""
