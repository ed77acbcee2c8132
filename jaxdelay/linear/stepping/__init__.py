"""The integrator behind `simulate`.

`loop` and `drive` state the equation, `past` stores its solution, `step` takes one step, `march` chooses the
steps, `derivatives` differentiates them, and `response` ties these together.
"""
