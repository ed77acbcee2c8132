"""The integrator for any delay equation.

A call goes one way. `solve` checks the arguments, `functions` traces them, `tracing` poses the `problem`, and
`derivatives` runs the `loop` on it. Each attempt of the loop is planned and judged in `decisions`, cut at
switches and events in `switching`, and taken in `step`. That reads the `past` within one `stretch` between
`breakpoints`, and hands the stages to a `stepper`: `runge_kutta` or `radau`. Noise goes to `stochastic`.
"""
