"""The integrator behind `simulate`.

A `problem` is a `loop` under a `drive`, whose signals are `sources`. `response` finds room for it and calls
`march`, which chooses the steps. `step` takes each and `past` stores it. `derivatives` replays them.
"""
