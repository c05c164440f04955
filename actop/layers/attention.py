"""`attention`, as users call it."""

import math
import numbers
from functools import partial
from typing import Any, cast

import numpy as np

from actop.arrays.numpy_library import as_number
from actop.layers.activation import ActivationLike, Applied
from actop.layers.backward import Backward, Wrt
from actop.layers.function import LayerFunction, Settings
from actop.ops.attention import op


class Attention(LayerFunction):
    """Computes `softmax(score(scale * q @ k.T) + mask) @ v`, without holding all the scores.

    Args:
        q: The queries, as (..., L, E). The leading axes of `q`, `k` and `v` broadcast.
        k: The keys, as (..., S, E). Along axis -3, `k` and `v` may have a divisor of `q`'s heads,
            each serving that many neighbouring heads. If their counts differ, one must divide the
            other.
        v: The values, as (..., S, Ev).
        mask: Booleans, with True for a pair that takes part, or floats, which are added. It
            broadcasts against the scores (..., L, S) and may not enlarge them. An integer mask is a
            `TypeError`, since it could mean either.
        causal: Whether query i sees only the keys up to `i + S - L`. So the queries are the last L
            of the S positions, whereas PyTorch's `is_causal` makes them the first.
        window: A query sees only the keys less than this many positions away. It is at least 1.
        scale: A finite number, by default `1 / sqrt(E)`.
        score: An element-wise operator, its name, a formula, or a `functools.partial` of one.
        out: The array to write the result (..., L, Ev) to, such as a transposed view.
    """

    __name__, _inputs, _role = "attention", ("q", "k", "v", "mask"), "score"

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        mask: Any = None,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        score: ActivationLike = None,
        out: Any = None,
    ) -> Any:
        arrays = (q, k, v) if mask is None else (q, k, v, mask)
        return self._call(_settings(mask, causal, window, scale), score, arrays, out)

    def vjp(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        mask: Any = None,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        score: ActivationLike = None,
    ) -> tuple[Any, Backward]:
        """Returns `y`, and `backward(dy, *, wrt=None, out=None)` for `dq, dk, dv`."""
        arrays = (q, k, v) if mask is None else (q, k, v, mask)
        return self._vjp(_settings(mask, causal, window, scale), score, arrays)

    def backward(
        self,
        dy: Any,
        q: Any,
        k: Any,
        v: Any,
        *,
        mask: Any = None,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        score: ActivationLike = None,
        wrt: Wrt = None,
        out: Any = None,
    ) -> Any:
        """Computes `dq, dk, dv` from the output's gradient and the layer's arguments."""
        arrays = (q, k, v) if mask is None else (q, k, v, mask)
        return self._backward(dy, wrt, out, _settings(mask, causal, window, scale), score, arrays)

    def _op(self, settings: Settings, applied: Applied, again: partial[Any]) -> op.Attention:
        (causal, window), masks, scales = settings
        formula, scale = applied.bound(self.__name__), cast(float, scales[0]) if scales else None
        return op.Attention.of(formula, causal, window, bool(masks), scale, again)


def _settings(mask: Any, causal: Any, window: Any, scale: Any) -> Settings:
    if type(causal) is not bool:
        if not isinstance(causal, np.bool_):
            raise TypeError(f"attention: causal must be True or False, not {type(causal).__name__}")
        causal = bool(causal)
    if window is not None:
        if isinstance(window, bool) or not isinstance(window, numbers.Integral):
            raise TypeError(f"attention: window must be an int, not {type(window).__name__}")
        if (window := int(window)) < 1:
            raise ValueError(f"attention: window must be at least 1, not {window}")
    scales = () if scale is None else (_scale(scale),)
    return (causal, window), () if mask is None else ("mask",), scales


def _scale(scale: Any) -> float:
    if type(scale) is not float:
        if not isinstance(scale, numbers.Real):
            raise TypeError(f"attention: scale must be a real number, not {type(scale).__name__}")
        scale = float(as_number("attention: scale", scale))
    if not -math.inf < scale < math.inf:
        raise ValueError(f"attention: scale must be finite, not {scale}")
    return scale


attention = Attention()
