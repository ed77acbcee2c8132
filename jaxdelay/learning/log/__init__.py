"""From a log as it was recorded to Riemann sums against windows."""
