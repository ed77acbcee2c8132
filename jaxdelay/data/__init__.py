"""Logs on an even clock and in standard units. Nothing here knows of a model."""
