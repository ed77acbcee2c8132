import hypothesis
import matplotlib

import jaxdelay  # noqa: F401  (turns on double precision before any test imports JAX)

matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("seeded")
