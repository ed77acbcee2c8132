"""Point-delay models of a log, and what they show of it."""
