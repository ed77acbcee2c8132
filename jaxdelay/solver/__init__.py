"""The integrator for any delay equation."""
