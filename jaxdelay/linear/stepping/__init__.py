"""The integrator behind `simulate`: loop (the equation), past (its store), step, march and replay."""
