"""Linear time-delay plants, their controllers and model-based design."""
