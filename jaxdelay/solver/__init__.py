"""The integrator for any delay equation.

A call goes one way. `solve` checks the arguments, `tracing` turns them into a `problem`, and `derivatives`
runs the `loop` on it. Each attempt of the loop is planned and judged in `decisions`, and taken in `step`,
which reads the `past` between `breakpoints` and hands the stages to `runge_kutta`.
"""
