"""Equations with known answers. Sharing the functions lets the tests share compiled programs."""

import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from jaxdelay.results import is_traced


def decay(t, x, lagged, a):
    return -a * lagged[0]


def mackey_glass(t, x, lagged, beta):
    return beta * lagged[0] / (1 + lagged[0] ** 10) - 0.1 * x


def forced(t, x, lagged, u):
    return u(t) - lagged[0]


def decay_from_one(t, a=1, tau=1):
    """x' = -a x(t - tau) from the history 1, summed without rounding."""
    t, a, tau = map(Fraction, (t, a, tau))
    terms = range(math.floor(t / tau) + 2)
    return float(sum((-a * (t - (k - 1) * tau)) ** k / math.factorial(k) for k in terms))


def impulse_response(t, a, tau, integrals=0, terms=8):
    """x' = -a x(t - tau) from the history 0 and x(0) = 1, integrated so often. It can be differentiated."""
    total = sum(
        jnp.where(t >= k * tau, (-a) ** k * (t - k * tau) ** (k + integrals), 0)
        / math.factorial(k + integrals)
        for k in range(terms)
    )
    return total if is_traced(total) else np.asarray(total)
