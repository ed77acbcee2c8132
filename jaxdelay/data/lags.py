"""Regressions on the past of a signal, which assume no order and no delay."""

import numpy as np
from jaxtyping import Float, Int


def lag_edges(longest: int, per_octave: int) -> Int[np.ndarray, " bins+1"]:
    """Bins of lags from one sample to about `longest`, which widen in proportion. Coarser ones nest."""
    octaves = max(round(np.log2(max(longest, 1))), 2)
    return np.unique((2 ** (np.arange(octaves * per_octave + 1) / per_octave)).round().astype(int))


def past_means(
    signals: Float[np.ndarray, "channels samples"], edges: Int[np.ndarray, " bins+1"]
) -> Float[np.ndarray, "bins*channels samples"]:
    """Each signal's mean over each bin of lags, which may be negative. Beyond its run it is constant."""
    samples, longest = signals.shape[1], edges[-1]
    sums = np.pad(signals, ((0, 0), (longest, max(-edges[0], 0))), "edge").cumsum(1)
    means = np.empty((len(edges) - 1, *signals.shape))
    for mean, near, far in zip(means, edges, edges[1:], strict=False):
        np.subtract(sums[:, longest - near :][:, :samples], sums[:, longest - far :][:, :samples], out=mean)
        mean /= far - near
    return means.reshape(-1, samples)
