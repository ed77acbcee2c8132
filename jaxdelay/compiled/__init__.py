"""What both integrators need from JAX and XLA and do not get as it is. Nothing here knows about delays."""
