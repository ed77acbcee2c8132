"""Discrete-time algebra on the host, for stacks of small systems: sampling, Riccati equations and filtering.

Nothing here is compiled. A search over model structures meets a new shape at every step, and a stack costs
hardly more than one system, which makes derivatives by finite differences cheap.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

Stack = Float[np.ndarray, "*stack rows columns"]

_TAYLOR_TERMS = 9
# The exponential's series over half a step and over a whole one.
_TAYLOR = np.array([[time**k / math.factorial(k) for k in range(_TAYLOR_TERMS)] for time in (0.5, 1)])
_MOST_DOUBLINGS = 48


class Sampled(NamedTuple):
    """x' = A x + B u + w over a tick: x becomes `transition` x + `whole` u + noise of covariance `noise`.

    Column j of `late` is the part of `whole` that comes from the last `shares[j]` of the tick.
    """

    transition: Stack
    whole: Stack
    late: Stack
    noise: Stack


def sample_exactly(A: Stack, B: Stack, W: Stack, dt: float, shares: Float[np.ndarray, "*stack m"]) -> Sampled:
    """By scaling and squaring, which doubles the covariance of the noise, of intensity W, along the way."""
    square = A @ A
    rate = np.abs(square @ square).sum(-1).max(initial=0) ** 0.25
    squarings = max(math.ceil(math.log2(12 * rate * dt + 1e-9)), 3)
    step = dt / 2**squarings
    powers = np.empty((_TAYLOR_TERMS, *A.shape))
    powers[0], powers[1], powers[2] = np.eye(A.shape[-1]), step * A, step**2 * square
    np.matmul(powers[1:3], powers[2], out=powers[3:5])
    np.matmul(powers[1:5], powers[4], out=powers[5:])
    half, flow = (_TAYLOR @ powers.reshape(_TAYLOR_TERMS, -1)).reshape(2, *A.shape)
    noise = step / 6 * (W + 4 * half @ W @ half.mT + flow @ W @ flow.mT)  # Simpson's rule
    # A share is a fraction of one step and then whole steps, which join in by their binary digits.
    steps = np.clip(shares[(0,) * (shares.ndim - 1)] * 2**squarings, 0, 2**squarings - 1).astype(int)
    degrees = np.arange(1, _TAYLOR_TERMS + 1).reshape(-1, *[1] * B.ndim)
    terms = powers @ B * (step / degrees.cumprod(0))
    whole, late = terms.sum(0), (terms * (shares * 2**squarings - steps)[..., None, :] ** degrees).sum(0)
    for k in range(squarings):
        late = np.where(steps >> k & 1, whole + flow @ late, late)
        whole, noise, flow = whole + flow @ whole, noise + flow @ noise @ flow.mT, flow @ flow
    return Sampled(flow, whole, late, noise)


def riccati(A: Stack, G: Stack, H: Stack) -> Stack:
    """The stabilising X = H + A'X (I + G X)⁻¹ A, by the structure-preserving doubling algorithm.

    Raises `numpy.linalg.LinAlgError` if there is none.
    """
    eye = np.eye(A.shape[-1])
    for _ in range(_MOST_DOUBLINGS):
        inverse = np.linalg.inv(eye + G @ H)
        ahead = inverse @ A
        A, G, H = A @ ahead, G + A @ inverse @ G @ A.mT, H + A.mT @ H @ ahead
        size = np.abs(A).max(initial=0)
        if size < 1e-7:
            return (H + H.mT) / 2
        if not size < 1e60:
            break
    raise np.linalg.LinAlgError("The Riccati equation has no stabilising solution.")


def continuous_riccati(F: Stack, S: Stack, W: Stack) -> Stack:
    """The stabilising P of F'P + P F - P S P + W = 0, by a Cayley transform to `riccati`'s equation.

    A second pass, on what the first left over, regains the digits that cheap control costs.
    """
    eye, P = np.eye(len(F)), np.zeros_like(F)
    # The mean size of the Hamiltonian's eigenvalues is free of units. The factor keeps it off F's own.
    shift = 0.618 * np.exp(np.linalg.slogdet(np.block([[F, -S], [-W, -F.T]]))[1] / (2 * len(F)))
    for _ in range(2):
        shifted, defect = F - S @ P - shift * eye, F.T @ P + P @ F - P @ S @ P + W
        inverse = np.linalg.inv(shifted)
        scaled = 2 * shift * np.linalg.inv(shifted + S @ inverse.T @ defect)
        P = P + riccati(eye + scaled, scaled @ S @ inverse.T, scaled.T @ defect @ inverse)
    return P


def kalman(A: Stack, C: Stack, W: Stack, V: Stack) -> tuple[Stack, Stack]:
    """The steady gain of the one-step predictor, and the covariance of its innovations."""
    seen = riccati(A.mT, C.mT @ np.linalg.solve(V, C), W) @ C.mT
    S = C @ seen + V
    return A @ np.linalg.solve(S, seen.mT).mT, S


def in_blocks(signals: Float[np.ndarray, "channels samples"], length: int) -> Float[np.ndarray, "blocks _"]:
    """The signals as `Filter` takes them: padded with zeros, and with a row for each block of samples."""
    channels, samples = signals.shape
    padded = np.zeros((channels, samples + -samples % length))
    padded[:, :samples] = signals
    return padded.reshape(channels, -1, length).swapaxes(0, 1).reshape(-1, channels * length)


class Filter:
    """A stack of systems x[k+1] = A x[k] + B z[k] with the outputs C x[k] + D z[k], all on one signal z.

    Within a block of samples the response is one matrix product. The states between the blocks follow from
    a parallel prefix sum, so no loop runs over the samples.
    """

    def __init__(self, A: Stack, B: Stack, C: Stack, D: Stack):
        (stack, d, channels), p = B.shape, C.shape[1]
        self.length = length = 32 if p * channels <= 8 else 16
        seen, reached = C, B
        while seen.shape[1] < p * length:
            seen, reached, A = np.hstack([seen, seen @ A]), np.dstack([A @ reached, reached]), A @ A
        self.leap = A.mT
        self.seen = seen.reshape(stack, length, p, d).transpose(0, 2, 3, 1).copy()
        self.reached = reached.reshape(stack, d, length, channels).transpose(0, 3, 2, 1).reshape(stack, -1, d)
        pulses = np.zeros((stack, p, channels, 2 * length - 1))
        pulses[..., length - 1] = D
        pulses[..., length:] = (seen[:, :-p] @ B).reshape(stack, -1, p, channels).transpose(0, 2, 3, 1)
        size = pulses.itemsize
        shape, strides = (*D.shape, length, length), (*pulses.strides[:3], -size, size)
        toeplitz = np.ndarray(shape, float, pulses, size * (length - 1), strides)
        self.toeplitz = toeplitz.reshape(stack, p, -1, length)

    def states(
        self, blocks: Float[np.ndarray, "blocks _"], start: Any, members: slice = slice(None)
    ) -> Float[np.ndarray, "stack blocks d"]:
        """The states of some `members` where each block begins, for a signal from `in_blocks`."""
        leap, shift = self.leap[members], 1
        states = np.empty((len(leap), len(blocks), leap.shape[1]))
        states[:, 0], states[:, 1:] = start, blocks[:-1] @ self.reached[members]
        while shift < len(blocks) and np.abs(leap).max() > 1e-15:
            states[:, shift:] += states[:, :-shift] @ leap
            leap, shift = leap @ leap, 2 * shift
        return states

    def __call__(
        self, blocks: Float[np.ndarray, "blocks _"], start: Any, members: slice = slice(None)
    ) -> Float[np.ndarray, "stack p samples"]:
        outputs = blocks @ self.toeplitz[members]
        outputs += self.states(blocks, start, members)[:, None] @ self.seen[members]
        return outputs.reshape(*outputs.shape[:2], -1)

    def free_response(self, samples: int) -> Float[np.ndarray, "d p samples"]:
        """The first member's outputs from each unit state."""
        leap, (p, d, length) = self.leap[0], self.seen.shape[1:]
        states = np.eye(d)
        while len(states) * length < samples * d:
            states, leap = np.vstack([states, states @ leap]), leap @ leap
            leap[np.abs(leap) < 1e-100] = 0  # Subnormal numbers are slow.
        outputs = states[: d * -(-samples // length)] @ self.seen[0]
        return outputs.reshape(p, -1, d, length).transpose(2, 0, 1, 3).reshape(d, p, -1)[..., :samples]
