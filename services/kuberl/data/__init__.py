"""Rows: reading them, checking them and drawing them in order."""
