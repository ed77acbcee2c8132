"""The integrator for any delay equation.

A call goes one way. `solve` checks the arguments, `functions` traces them, and `tracing` poses the `problem`.
`attempts` finds room for it, and `derivatives` runs the `loop`. Each step is planned and judged in
`decisions`, taken in `step`, and cut at switches and events in `switching`. It reads the `past` within one
`stretch` between `breakpoints`, and hands the stages to a `stepper`: `runge_kutta` or `radau`. Noise goes to
`stochastic`.
"""
