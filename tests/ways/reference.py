"""What a call must give in one way: the dtype, the float64 values, and a bound for each element.

The bounds follow the manual. A sum of K products is within K·eps·Σ|a·b|. A formula is within
8 ULP, plus whatever the error of its inputs changes, which is found by moving each of them. Each
rounding to a narrower type that the manual allows adds half an ULP of that type.
"""

from functools import partial, reduce
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

from tests.ways.calls import FLOATS, Array, Lookup, Pool
from tests.ways.formulas import ALONG, FORMULAS
from tests.ways.ways import TRACED, Runner, as_tuple

SINGLE, DOUBLE = FLOATS[2:]
FROM_OUTPUT = "sigmoid", "tanh", "softmax", "log_softmax"  # autograd keeps their rounded result


class Bounded(NamedTuple):
    exact: torch.Tensor
    error: torch.Tensor

    def rounded(self, dtype):
        return Bounded(self.exact, self.error + _rounding(self.exact.abs() + self.error, dtype))

    def summed_to(self, shape, eps):
        """Up to 32 terms are added in pairs, or 64 in turn on a GPU, before float64 takes over."""
        terms = self.exact.numel() // max(int(np.prod(shape)), 1)
        share = min(terms, 64) * eps + terms * _eps(DOUBLE)
        error = self.error + share * self.exact.abs()
        return Bounded(self.exact.sum_to_size(shape), error.sum_to_size(shape))


def _eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def _computed_in(dtype):
    return DOUBLE if dtype == DOUBLE else SINGLE


def _coarsest(*dtypes):
    return max(dtypes, key=_eps)


def _rounding(size, dtype):
    least = 1e-303 if dtype == DOUBLE else 2.0**-25 if dtype == FLOATS[0] else 1e-35
    return size * (_eps(dtype) / 2) + least


def _wide(value):
    values = value.values if isinstance(value, Array) else value
    return torch.from_numpy(np.array(values).astype(float))


def _promoted(arrays, way, default):
    """By the rule of the way's library. `default` is for integers alone."""
    if not any(each.dtype in FLOATS for each in arrays):
        return default
    if not way.has_tensors:
        return reduce(np.add, [np.empty(0, each.dtype) for each in arrays]).dtype
    floats = [each for each in arrays if each.dtype in FLOATS]
    deciding = [each for each in floats if each.ndim] or floats
    return reduce(np.add, [np.empty(0, each.dtype) for each in deciding]).dtype


class Reference:
    """`results` and `gradients` hold a `Bounded` and a dtype for each array."""

    def __init__(self, call, way):
        self.call, self.way, self.rng = call, way, np.random.default_rng(0)
        self.inputs = {name: _wide(each) for name, each in call.inputs.items()}
        self.is_torchs = way.tool in TRACED
        self.outs, self.gradients = [], {}
        if isinstance(call, Lookup):
            self._lookup()
        elif isinstance(call, Pool):
            self._pool()
        elif call.is_layer:
            self._layer()
        else:
            self._operator()
        self.gradients = {
            name: (self.gradients[name].rounded(dtype), dtype)
            for name in call.floats
            for dtype in [call.arrays[name].dtype]
        }

    def _set_dtype(self, dtype):
        self.dtype, self.eps = dtype, _eps(_computed_in(dtype))
        self.stored = (self.way.tool == "out" and self.call.out_dtype) or dtype

    def _random(self, shape, dtype):
        return np.array(self.rng.standard_normal(shape)).astype(dtype)

    def _new_out(self, shape):
        """Makes an `out`, and returns the part of its old values that the call must keep."""
        kept = self.call.kept_of_out if self.way.tool == "out" else 0.0
        out = self._random(shape, self.stored)
        self.outs.append(out if kept else np.full(shape, np.nan, self.stored))
        return kept * _wide(out)

    def _given(self, name):
        """A number, or an array without axes, is rounded to the type of the computation."""
        exact = self.inputs[name]
        is_narrowed = self.is_torchs and not exact.ndim  # torch may round it to the result's type
        return Bounded(exact, exact.abs() * (_eps(self.dtype) if is_narrowed else self.eps) / 2)

    def _operator(self):
        default = SINGLE if self.way.has_tensors else DOUBLE
        self._set_dtype(_promoted(list(self.call.arrays.values()), self.way, default))
        results, gradients = self._formula([*map(self._given, self.inputs)])
        self.results = []
        for exact, error in results:
            old = self._new_out(exact.shape)
            result = Bounded(exact + old, error + self.eps * old.abs())
            self.results.append((result.rounded(self.stored), self.stored))
        self._sum_gradients(self.inputs, gradients)

    def _sum_gradients(self, names, gradients):
        for name, gradient in zip(names, gradients, strict=True):
            gradient = gradient.rounded(self.dtype) if self.is_torchs else gradient
            self.gradients[name] = gradient.summed_to(self.inputs[name].shape, self.eps)

    def _formula(self, inputs):
        """The results, and each input's gradient in the broadcast shape. It draws `dys`."""
        call, count = self.call, len(inputs)
        points = torch.broadcast_tensors(*[each.exact for each in inputs])
        if call.formula is None:
            self.dys = [self._random(points[0].shape, self.dtype)]
            dy = _wide(self.dys[0])
            return inputs, [Bounded(dy, torch.zeros_like(dy))]

        def function(*points):
            return as_tuple(FORMULAS[call.formula].reference(*points, **call.parameters))

        def evaluate(points):
            leaves = [each.clone().requires_grad_() for each in points]
            ys = function(*leaves)
            return [*torch.autograd.grad(ys, leaves, dys), *[y.detach() for y in ys]]

        self.dys = [self._random(y.shape, self.dtype) for y in function(*points)]
        dys = [*map(_wide, self.dys)]
        exact = evaluate(points)
        errors = [torch.zeros_like(each) for each in exact]
        for place, point in enumerate(points):
            reach = inputs[place].error + 4 * self.eps * point.abs()
            moved = [
                evaluate([*points[:place], point + share * reach, *points[place + 1 :]])
                for share in (-1, -0.5, 0.5, 1)
            ]
            for error, middle, *around in zip(errors, exact, *moved, strict=True):
                error += (torch.stack(around) - middle).abs().amax(0)

        # Where terms cancel, in a user's formula or in torch's, the ULP is that of the terms.
        terms = reduce(lambda size, x: size + x.abs() + size * x.abs(), points, 0)
        dy = sum(each.abs() for each in dys)
        if call.formula in ALONG:
            terms, dy = 1 + _largest(terms), _largest(dy) * 2
        is_from_output = self.way.tool in ("autograd", *TRACED) and call.formula in FROM_OUTPUT
        # torch's own operators round each step of a gated unit or a norm, and of most gradients.
        steps = _eps(self.dtype) * (self.way.tool == "exported")
        for place, (error, own) in enumerate(zip(errors, exact, strict=True)):
            is_gradient = place < count
            size = dy * (1 + terms) if is_gradient else terms
            error += 8 * self.eps * (own.abs() + size) + steps * own.abs()
            if is_gradient and is_from_output:
                error += _eps(self.dtype) * dy
            if self.way.is_on_gpu and self.dtype.itemsize == 2:  # instructions good to 14 bits
                error += _eps(self.dtype) / 2 * own.abs() + 2.0**-13 * size
            if steps and count > 1:
                error += steps * size / 2
        found = [*map(Bounded, exact, errors)]
        return found[count:], found[:count]

    def _finish(self, z):
        """Takes a layer's sums through the activation, and returns their gradient."""
        further = [name for name in self.inputs if name.startswith("activation.")]
        (y,), (dz, *gradients) = self._formula([z, *map(self._given, further)])
        self.results = [(y.rounded(self.stored), self.stored)]
        self._sum_gradients(further, gradients)
        return dz

    def _pool(self):
        """A window has at most 9 terms, and a pixel at most 9 windows."""
        call, x = self.call, self.inputs["x"]
        default = SINGLE if self.way.has_tensors else DOUBLE
        self._set_dtype(_promoted([call.arrays["x"]], self.way, default))
        function = partial(getattr(F, call.name), **call.options)
        y, pull = torch.func.vjp(function, x)
        self._new_out(y.shape)
        self.dys = [self._random(y.shape, self.dtype)]
        error = 9 * self.eps * function(x.abs()) * (call.name == "avg_pool2d")
        self.results = [(Bounded(y, error).rounded(self.stored), self.stored)]
        # torch's own kernels add up a gradient in the array's type.
        dy, eps = _wide(self.dys[0]), _eps(self.dtype) if self.is_torchs else self.eps
        self.gradients["x"] = Bounded(pull(dy)[0], 9 * eps * pull(dy.abs())[0])

    def _lookup(self):
        call, options = self.call, self.call.options
        self._set_dtype((self.way.tool == "out" and call.out_dtype) or np.dtype(options["dtype"]))
        indices, offsets, weights = map(call.arrays.get, call.operands)
        found = call.model.expected(indices, offsets, weights, options["mode"], options["features"])
        exact, sizes = map(torch.from_numpy, found)
        self.is_torchs = False
        self._new_out(exact.shape)
        self._finish(Bounded(exact, (np.diff(offsets).max(initial=1) + 3) * self.eps * sizes))

    def _layer_types(self, names, ndim):
        """Sets the result's dtype. Returns the coarsest that the sums may pass through."""
        call, way = self.call, self.way
        operands = [call.arrays[name] for name in names]
        if way.autocast and call.floats:
            own = DOUBLE if any(each.dtype == DOUBLE for each in operands) else call.autocast
            rest = [each for name, each in call.arrays.items() if name not in names]
            self._set_dtype(_promoted([np.empty((0,) * ndim or (), own), *rest], way, None))
            return _coarsest(own, self.dtype)
        self._set_dtype(_promoted(list(call.arrays.values()), way, DOUBLE))
        if self.is_torchs:
            return _coarsest(_promoted(operands, way, self.dtype), self.dtype)
        return self.dtype if way.is_on_gpu else _computed_in(self.dtype)

    def _layer(self):
        call, scale = self.call, self.call.options.get("scale", 1.0)
        names = [name for name in call.operands if name in self.inputs]
        operands = [self.inputs[name] for name in names]
        sums, pull = torch.func.vjp(call.sums, *operands)
        sizes, pull_sizes = torch.func.vjp(call.sums, *map(torch.abs, operands))
        narrow = self._layer_types(names, sums.ndim)
        eps = _eps(_computed_in(narrow))
        # Autocast rounds both operands. torch may round a sum before its bias, and after it.
        of_operands = _eps(narrow) * self.way.autocast
        rounds = narrow.itemsize == 2
        share = (call.terms + 2) * eps + of_operands + rounds * _eps(narrow) / 2 * len(names[2:])
        error = abs(scale) * (share * sizes + self._of_fft(sizes, *operands[:2]) * eps)
        z = Bounded(scale * sums, error).rounded(narrow)
        z = z.rounded(narrow) if scale != 1 else z
        old = self._new_out(sums.shape)
        addends = [Bounded(old, old.abs() * _eps(narrow))] if old.any() else []
        for addend in addends + [self._given(n) for n in self.inputs if n == "residual"]:
            z = Bounded(z.exact + addend.exact, z.error + addend.error)
            z = z.rounded(narrow if self.is_torchs else _computed_in(self.dtype))
        dz = self._finish(z).rounded(self.dtype)

        if "residual" in self.inputs:
            self._sum_gradients(["residual"], [dz])
        dz = dz.rounded(narrow)
        dz = Bounded(scale * dz.exact, abs(scale) * dz.error).rounded(narrow)
        found = pull(dz.exact), pull_sizes(dz.error), pull_sizes(dz.exact.abs() + dz.error)
        counts = torch.func.vjp(call.sums, *map(torch.ones_like, operands))[1](sums * 0 + 1)
        others = *operands[1::-1], torch.zeros(())
        for name, exact, error, size, count, other in zip(
            names, *found, counts, others, strict=False
        ):
            error = error + ((count + 2) * eps + of_operands) * size + count * _rounding(0, narrow)
            error += self._of_fft(size, dz.exact, other) * eps + rounds * _eps(narrow) / 2 * size
            self.gradients[name] = Bounded(exact, error).rounded(_coarsest(narrow, self.dtype))

    def _of_fft(self, sizes, a, b):
        """In eps. It is relative to the largest sum, which a stride may have skipped."""
        if self.call.options.get("method") != "fft":
            return 0
        return 8 * max(_largest(sizes), _largest(a) * _largest(b))


def _largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _compare(title, actual, expected, dtype):
    exact, error = expected.exact.numpy(), expected.error.numpy()
    assert (actual.dtype, actual.shape) == (dtype, exact.shape), (
        f"{title} is {actual.dtype} {actual.shape}, not {dtype} {exact.shape}"
    )
    wrong = ~(abs(actual.astype(float) - exact) <= error)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{title} is wrong in {wrong.sum()} of {wrong.size} places: "
            f"at {at} it is {float(actual[at])}, not {exact[at]} ± {error[at]:.3g}"
        )


def checked(call, way):
    """The `Outcome` of the call in this way, once it has been compared with the reference."""
    reference = Reference(call, way)
    outcome = Runner(call, way, reference.dys, reference.outs)()
    for actual, expected in zip(outcome.results, reference.results, strict=True):
        _compare("the result", actual, *expected)
    for name, actual in outcome.gradients.items():
        _compare(f"the gradient of {name}", actual, *reference.gradients[name])
    return outcome
