"""A gated recurrent unit (GRU) over a patient's sequence of event codes. It needs the jax extra.

The linear predictor is b'x + r'h, where x is the baseline covariates and h is the GRU's state after the last
event. `tokens` has a row of event codes for each patient, in which 0 is padding.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.errors import InputError
from unpooled.numerics.linalg import Floats

# JAX compiles once for each shape, so rows go in chunks of one size.
_CHUNK = 128


class Sizes(NamedTuple):
    """The number of event codes, and the lengths of a code's embedding, the hidden state and x."""

    vocabulary: int
    embedding: int
    hidden: int
    static: int

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The blocks of `theta`: b, r, the embeddings and the gates. So the intercept comes first."""
        gates = (3 * self.hidden, self.embedding + self.hidden + 1)
        return [(self.static,), (self.hidden,), (self.vocabulary, self.embedding), gates]

    def initial(self, rng: np.random.Generator) -> Floats:
        """Starting weights: 0 for b, and random for the rest."""
        spreads = (0, 0.3, 0.5, (self.embedding + self.hidden) ** -0.5)
        parts = [rng.normal(0, spread, shape) for spread, shape in zip(spreads, self.shapes, strict=True)]
        parts[-1][: self.hidden, -1] = 2  # The state starts out slow to forget.
        return np.concatenate([part.ravel() for part in parts])


def outputs(sizes: Sizes, theta: Floats, tokens: NDArray[np.intp], x: Floats) -> Floats:
    """Each patient's linear predictor."""
    return np.concatenate(_chunked(sizes, "output", theta, tokens, x, np.zeros(len(x))))[: len(x)]


def gradients(
    sizes: Sizes, theta: Floats, tokens: NDArray[np.intp], x: Floats, slope: Floats, each: bool
) -> Floats:
    """The gradient of the loss with respect to `theta`: a row for `each` patient, or one row for their sum.

    `slope` is the derivative of each patient's loss with respect to the linear predictor.
    """
    parts = _chunked(sizes, "each" if each else "sum", theta, tokens, x, slope)
    return np.concatenate(parts)[: len(x)] if each else np.asarray(np.sum(parts, axis=0))[None]


def _chunked(sizes: Sizes, kind: str, theta: Floats, *arrays: NDArray[Any]) -> list[Floats]:
    """Run a compiled function on chunks of rows, padding the last with zeros."""
    try:
        import jax
    except ImportError:
        raise InputError(
            'A GRU needs JAX. Install it with `pip install ".[jax]"` in a clone of unpooled.'
        ) from None

    def chunk(array: NDArray[Any], start: int) -> NDArray[Any]:
        part = array[start : start + _CHUNK]
        return np.concatenate([part, np.zeros((_CHUNK - len(part), *part.shape[1:]), part.dtype)])

    function, own = _compiled(sizes, kind, theta.ndim == 2), theta.ndim == 2
    with jax.enable_x64(True):
        return [
            np.asarray(
                function(chunk(theta, start) if own else theta, *(chunk(each, start) for each in arrays))
            )
            for start in range(0, max(len(arrays[0]), 1), _CHUNK)
        ]


@cache
def _compiled(sizes: Sizes, kind: str, own_weights: bool) -> Callable[..., Any]:
    """The function for a `kind`: the "output", the gradient for "each" row, or their "sum".

    With `own_weights`, each row has its own `theta`.
    """
    import jax
    import jax.numpy as jnp

    def output(theta: Any, tokens: Any, x: Any, _: Any) -> Any:
        parts = jnp.split(theta, np.cumsum([math.prod(shape) for shape in sizes.shapes])[:-1])
        linear, readout, embedding, gates = map(jnp.reshape, parts, sizes.shapes)
        entering, recurring = gates[:, : sizes.embedding], gates[:, sizes.embedding : -1]

        def step(state: Any, event: Any) -> tuple[Any, None]:
            new, old = event[0].reshape(3, -1), (recurring @ state).reshape(3, -1)
            keep, reset = jax.nn.sigmoid(new[:2] + old[:2])
            moved = keep * state + (1 - keep) * jnp.tanh(new[2] + reset * old[2])
            return jnp.where(event[1] > 0, moved, state), None

        events = embedding[tokens] @ entering.T + gates[:, -1]
        return linear @ x + readout @ jax.lax.scan(step, jnp.zeros(sizes.hidden), (events, tokens))[0]

    def pulled(theta: Any, tokens: Any, x: Any, slope: Any) -> Any:
        return slope * output(theta, tokens, x, slope)

    axes = (0 if own_weights else None, 0, 0, 0)
    if kind == "sum":
        return jax.jit(jax.grad(lambda *arguments: jax.vmap(pulled, axes)(*arguments).sum()))
    return jax.jit(jax.vmap(output if kind == "output" else jax.grad(pulled), axes))
