"""A continuous plant with its delays and its disturbances, from a log, by maximum likelihood."""
