"""Controllers and models from logs."""
