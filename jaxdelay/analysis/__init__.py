"""Stability, margins and design by gradient."""
