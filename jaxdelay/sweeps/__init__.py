"""Batched runs over grids of parameters."""
