"""A JAX primitive around a loop, which gives it a transpose and a batching rule of our choosing.

JAX cannot reverse a `while_loop`, and `custom_vjp` would rule out forward mode. A linear map that brings its
own transpose serves both modes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree import unflatten

from ..results import JaxdelayError
from .fusion import fused

Flat = Callable[..., Sequence[Any]]

FEW_TANGENTS = 16

_loop_p = Primitive("delay_loop")
_loop_p.multiple_results = True


def call(function: Callable[[Any], Any], point: Any) -> Any:
    """`function(point)` on pytrees of arrays, with the batching rule below."""
    function = jax.jit(function)
    return linear(lambda point, _: function(point), None, point, (), function.eval_shape(point))


def split(point: Any, tangent: Any) -> tuple[Any, Any]:
    """The leaves of `point` that vary, and those that do not, where `tangent` is None."""
    return eqx.partition(point, jax.tree.map(lambda _, d: d is not None, point, tangent))


def linear(forward: Callable[..., Any], backward: Any, point: Any, tangent: Any, like: Any) -> Any:
    """`forward(point, tangent)`, shaped `like`, whose transpose is `backward(point, cotangent)`."""
    (points, point_tree), (tangents, tangent_tree) = jax.tree.flatten(point), jax.tree.flatten(tangent)
    outputs, output_tree = jax.tree.flatten(like)
    count = len(points)

    def flat(function: Any, tree: Any) -> Flat:
        def on_leaves(*xs: Any) -> list:
            return jax.tree.leaves(function(unflatten(point_tree, xs[:count]), unflatten(tree, xs[count:])))

        return on_leaves

    transpose = backward and flat(backward, output_tree)
    return unflatten(output_tree, _bind(flat(forward, tangent_tree), transpose, points, tangents, outputs))


def _bind(forward: Flat, backward: Flat | None, points: Sequence, tangents: Sequence, like: Sequence) -> list:
    avals = tuple(jax.core.ShapedArray(y.shape, y.dtype) for y in like)
    return _loop_p.bind(
        *points, *tangents, forward=forward, backward=backward, points=len(points), avals=avals
    )


def _run(*operands: Any, forward: Flat, **_: Any) -> Sequence[Any]:
    return fused(forward, *operands)


def _transpose(cotangents: list, *operands: Any, backward: Flat | None, points: int, **_: Any) -> list:
    if backward is None:
        raise JaxdelayError(
            "A second derivative of solve or simulate needs forward mode on the outside, as in "
            "jax.hessian or jax.jvp(jax.grad(...))."
        )
    tangents = operands[points:]
    like = [y.aval if ad.is_undefined_primal(y) else y for y in tangents]
    found = _bind(backward, None, [*operands[:points], *map(ad.instantiate_zeros, cotangents)], [], like)
    return [None] * points + [
        d if ad.is_undefined_primal(y) else None for d, y in zip(found, tangents, strict=True)
    ]


def _jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple[list, list]:
    """Reached by second derivatives alone."""
    moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    real = [k for k, aval in enumerate(params["avals"]) if jnp.issubdtype(aval.dtype, jnp.floating)]

    def forward(*operands: Any) -> Sequence[Any]:
        def function(*values: Any) -> list:
            replaced = dict(zip(moving, values, strict=True))
            outputs = params["forward"](*(replaced.get(k, y) for k, y in enumerate(operands[: len(primals)])))
            return [outputs[k] for k in real]

        return jax.jvp(function, [operands[k] for k in moving], list(operands[len(primals) :]))[1]

    found = iter(
        _bind(forward, None, primals, [tangents[k] for k in moving], [params["avals"][k] for k in real])
    )
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in params["avals"]]
    return _loop_p.bind(*primals, **params), [next(found) if k in real else z for k, z in enumerate(zeros)]


def _batch(
    operands: Sequence, axes: Sequence, *, forward: Flat, backward: Any, points: int, avals: Any
) -> Any:
    size = next(y.shape[axis] for y, axis in zip(operands, axes, strict=True) if axis is not None)
    # Every member gets a tangent of its own, so that JAX sums the cotangents of those that are shared.
    shared = {k for k in range(points) if axes[k] is None}
    operands = [
        y if k in shared else batching.bdim_at_front(y, axes[k], size) for k, y in enumerate(operands)
    ]
    # A processor runs one small loop after another faster than a batch that it has to gather and scatter.
    # But many tangents at one point, as in a Jacobian, share all their steps.
    in_turn = jax.default_backend() == "cpu"
    forward = _each(forward, shared, in_turn and not (len(shared) == points and size > FEW_TANGENTS))
    backward = backward and _each(backward, shared, in_turn)
    like = [jax.core.ShapedArray((size, *aval.shape), aval.dtype) for aval in avals]
    outputs = _bind(forward, backward, operands[:points], operands[points:], like)
    return outputs, [0] * len(outputs)


def _each(function: Flat, shared: set[int], in_turn: bool) -> Flat:
    """`function` over the first axis of all operands but those with the numbers `shared`."""

    def batched(*operands: Any) -> Sequence[Any]:
        def member(own: list) -> Sequence[Any]:
            return function(*(operands[k] if k in shared else y for k, y in enumerate(own)))

        own = [None if k in shared else y for k, y in enumerate(operands)]
        return lax.map(member, own) if in_turn else jax.vmap(member)(own)

    return batched


_loop_p.def_impl(_run)
_loop_p.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(_loop_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
batching.primitive_batchers[_loop_p] = _batch
