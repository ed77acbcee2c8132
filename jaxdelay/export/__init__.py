"""Sampled controllers for other tools."""
