"""Optimal controllers of a known plant."""
