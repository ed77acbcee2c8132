"""Moved to `compiled.closures`."""

from ..compiled.closures import Static as Static
