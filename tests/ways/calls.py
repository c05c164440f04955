"""Calls of each operation, apart from any array library, and the drawing of random ones."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import actop
from tests.convolution.reference import Case
from tests.embedding.reference import Model
from tests.ways import formulas
from tests.ways.formulas import FORMULAS

FLOATS = [np.dtype(each) for each in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(each) for each in (np.int8, np.uint8, np.int16, np.int64, bool)]
LAYOUTS = ["dense", "transposed", "channels last", "stepped", "reversed", "repeated"]


class Array(NamedTuple):
    values: np.ndarray
    layout: str = "dense"

    def __repr__(self):
        return f"<{self.values.dtype} {self.values.shape} {self.layout}>"

    def sent(self, send, kind):
        """In the library that `send` copies to, with as much of the layout as that library has."""
        values, ndim = self.values, self.values.ndim
        layout = "dense" if kind == "numba" or not (ndim and values.size) else self.layout
        is_tensor = kind in ("cpu", "cuda")
        if layout in ("transposed", "channels last"):
            moved = max(ndim - 3, 0)
            last = [*range(moved), *range(moved + 1, ndim), moved]
            order = last if layout == "channels last" else [*range(ndim)][::-1]
            base, back = send(values.transpose(order).copy()), np.argsort(order).tolist()
            return base.permute(back) if is_tensor else base.transpose(back)
        if layout == "reversed" and not is_tensor:
            return send(values[..., ::-1].copy())[..., ::-1]
        if layout in ("stepped", "reversed"):
            spaced = np.ones((*values.shape[:-1], 2 * values.shape[-1]), values.dtype)
            spaced[..., 1::2] = values
            return send(spaced)[..., 1::2]
        if layout == "repeated":
            base = send(values[:1].copy())
            return base.expand(values.shape) if is_tensor else np.broadcast_to(base, values.shape)
        return send(values.copy())


@dataclasses.dataclass
class Call:
    """An operator's call. A subclass is a layer's, where the formula is the activation."""

    inputs: dict[str, Array | float]
    formula: str | None = None
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # a layer's own keywords
    # The rest is for the ways that have a use for it.
    autocast: np.dtype = FLOATS[1]
    out_dtype: np.dtype | None = None  # by default the result's
    out_layout: str = "dense"
    out_scale: float = 0.0  # how much of `out` stays, where the operation can add to it
    trains: bool = True  # whether a compiled or exported call also gives gradients

    is_layer = False
    is_one_graph = True

    @property
    def arrays(self):
        return {name: each.values for name, each in self.inputs.items() if isinstance(each, Array)}

    @property
    def floats(self):
        """The names of the inputs that get gradients."""
        return tuple(name for name, values in self.arrays.items() if values.dtype in FLOATS)

    @property
    def kept_of_out(self):
        return float(bool(self.out_scale))

    def out_keywords(self):
        return {"accumulate": True} if self.out_scale else {}

    def bound(self, inputs):
        """(the operation, its arguments, its keywords), for these arrays of some library."""
        return FORMULAS[self.formula].operator, list(inputs.values()), self.parameters

    def run(self, inputs, **more):
        operation, arguments, keywords = self.bound(inputs)
        return operation(*arguments, **keywords, **more)


class Layer(Call):
    """The activation's further inputs are named as `wrt` takes them: "activation.up"."""

    is_layer = True
    operands = "x", "weight", "bias"
    kept_of_out = 0.0

    def out_keywords(self):
        return {}

    def activation(self, inputs):
        if self.formula is None:
            return None
        formula = FORMULAS[self.formula]
        further = {name: inputs["activation." + name] for name in formula.inputs[1:]}
        if further or self.parameters:
            return partial(formula.operator, **further, **self.parameters)
        return self.formula

    def bound(self, inputs):
        keywords = {**self.options, "activation": self.activation(inputs)}
        if "residual" in inputs:
            keywords["residual"] = inputs["residual"]
        return self.operation, [inputs[name] for name in self.operands if name in inputs], keywords

    @property
    def needs_values(self):
        """Whether it has only integers, so wide that their values decide if the sums are exact."""
        return not self.floats and any(each.itemsize > 2 for each in self.arrays.values())

    @property
    def is_one_graph(self):
        return not self.needs_values

    @property
    def terms(self):
        """The length of each sum."""
        return self.arrays[self.operands[0]].shape[-1]


class Linear(Layer):
    operation = actop.linear

    def sums(self, x, weight, bias=0.0):
        return x @ weight.T + bias


class Matmul(Layer):
    operation, operands = actop.matmul, ("a", "b")

    @property
    def kept_of_out(self):
        return self.out_scale

    def out_keywords(self):
        return {"out_scale": self.out_scale}

    def sums(self, a, b):
        return a @ b


class Conv2d(Layer):
    operation = actop.conv2d

    @property
    def is_one_graph(self):
        return super().is_one_graph and self.options.get("method") != "fft"

    @property
    def terms(self):
        return int(np.prod(self.arrays["weight"].shape[1:]))

    def sums(self, x, weight, bias=None):
        options = {name: value for name, value in self.options.items() if name != "method"}
        case = Case((1, *x.shape[-3:]), weight.shape, **options)
        rows, columns = case.pads()
        padded = F.pad(x, (*columns, *rows))
        return F.conv2d(padded, weight, bias, case.stride, 0, case.dilation, case.groups)


@dataclasses.dataclass
class Pool(Call):
    name: str = "max_pool2d"

    kept_of_out = 0.0

    def out_keywords(self):
        return {}

    def bound(self, inputs):
        return getattr(actop, self.name), [inputs["x"]], self.options


@dataclasses.dataclass
class Lookup(Layer):
    model: Any = dataclasses.field(default=None, repr=False)
    tables: Any = dataclasses.field(default=None, repr=False)

    operands = "indices", "offsets", "weights"
    floats, is_one_graph = (), False

    @property
    def operation(self):
        return self.tables


class Draw:
    def __init__(self, rng):
        self.rng = rng
        one, integers = [self.pick(FLOATS)], self.pick(INTEGERS)
        self.dtypes = self.pick([one, one, one, FLOATS, FLOATS, [*one, integers], [integers]])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    def extent(self):
        return 0 if self.chance(0.02) else self.pick([1, 2, 3, 5, 7, 18])

    def shape(self, *ranks):
        return tuple(self.extent() for _ in range(self.pick(ranks)))

    def within(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.35):
            return shape
        kept = shape[self.rng.integers(len(shape) + 1) :]
        return tuple(1 if self.chance(0.3) else extent for extent in kept)

    def array(self, shape, size=1.0, dtypes=None):
        dtype = self.pick(dtypes or self.dtypes)
        if dtype in FLOATS:
            values = self.rng.standard_normal(shape) * size
        else:
            values = self.rng.integers(-2 if dtype.kind == "i" else 0, 3, shape)
        values = np.array(values).astype(dtype)
        layout = "dense" if self.chance(0.5) else self.pick(LAYOUTS)
        if layout == "repeated" and shape:
            values[1:] = values[:1]
        return Array(values, layout)

    def beside(self, shape):
        """An input that may not enlarge a result of this shape."""
        return self.pick([0.75, -1.5, 2]) if self.chance(0.15) else self.array(self.within(shape))

    def formula(self, name):
        choices = FORMULAS[name].parameters if name else {}
        return {"formula": name, "parameters": {k: self.pick(v) for k, v in choices.items()}}

    def for_ways(self):
        return {
            "autocast": self.pick([FLOATS[0], FLOATS[1], FLOATS[1]]),
            "out_dtype": self.pick([None] * 4 + FLOATS),
            "out_layout": self.pick(LAYOUTS[:-1]),
            "out_scale": self.pick([0.0, 0.0, -0.5]),
            "trains": self.chance(0.5),
        }

    def layer(self, cls, inputs, shape, options, **more):
        """With an activation, and anything else that this layer may have."""
        group = self.pick([[None], [*formulas.ONE_INPUT], [*formulas.SEVERAL_INPUTS]])
        name = self.pick([each for each in group if not str(each).startswith("fake")])
        if cls in (Linear, Conv2d):
            if self.chance(0.6):
                inputs["bias"] = self.array(inputs["weight"].values.shape[:1])
            if self.chance(0.6):
                inputs["residual"] = self.beside(shape)
        for further in FORMULAS[name].inputs[1:] if name else ():
            inputs["activation." + further] = self.beside(shape)
        return cls(inputs, options=options, **self.formula(name), **self.for_ways(), **more)


def _operator(group, draw, seed):
    name = [*group][seed % len(group)]
    first, *rest = FORMULAS[name].inputs
    if group is formulas.ALONG:
        shape = whole = draw.shape(1, 2, 2, 3)
    else:
        whole = draw.shape(0, 1, 2, 2, 3, 3, 4)
        shape = draw.within(whole) if rest else whole
    inputs = {first: draw.array(shape, 2.0)} | {each: draw.beside(whole) for each in rest}
    return Call(inputs, **draw.formula(name), **draw.for_ways())


def _linear(draw, seed):
    batch, (outputs, terms) = draw.shape(0, 1, 1, 2, 3), draw.shape(2)
    x, weight = draw.array((*batch, terms)), draw.array((outputs, terms), max(terms, 1) ** -0.5)
    return draw.layer(Linear, {"x": x, "weight": weight}, (*batch, outputs), {})


def _matmul(draw, seed):
    batch, (rows, terms, columns) = draw.shape(0, 1, 2, 2), draw.shape(3)
    a = (terms,) if draw.chance(0.15) else (*draw.within(batch), rows, terms)
    b = (terms,) if draw.chance(0.15) else (*draw.within(batch), terms, columns)
    inputs = {"a": draw.array(a), "b": draw.array(b, max(terms, 1) ** -0.5)}
    scale = draw.pick([1.0, 1.0, 0.3, 0.3, -1.7, -1.7, 0.0, 1e-4, 1e-42])
    return draw.layer(Matmul, inputs, (np.ones(a) @ np.ones(b)).shape, {"scale": scale})


def _conv2d(method, draw, seed):
    case = Case.random(draw.rng, channels=(1, 2, 3), slack=(0, 1, 6))
    batch = draw.pick([case.x[:1]] * 8 + [(), (), (0,)])
    options = {**case.options, "method": method}
    x = draw.array((*batch, *case.x[1:]))
    inputs = {"x": x, "weight": draw.array(case.weight, np.prod(case.weight[1:]) ** -0.5)}
    sums = Conv2d(inputs, options=options).sums(torch.ones(x.values.shape), torch.ones(case.weight))
    return draw.layer(Conv2d, inputs, tuple(sums.shape), options)


def _pool(name, draw, seed):
    taps = draw.pick([(2, 2), (3, 3), (1, 4)])
    options = {"kernel_size": taps, "stride": draw.pick([None, 1, (2, 3)])}
    options |= {"padding": (taps[0] // 2, draw.pick([0, 1])), "ceil_mode": draw.chance(0.5)}
    batch, plane = draw.shape(0, 1, 1), [each + draw.extent() for each in taps]
    x = draw.array((*batch, draw.pick([1, 3, 18]), *plane))
    return Pool({"x": x}, options=options, name=name, **draw.for_ways())


def _lookup(draw, seed):
    mode = ["sum", "mean", "none"][seed % 3]
    widths = [6, 6] if mode == "none" else [draw.pick([2, 6, 34]) for _ in range(2)]
    model = Model(draw.rng, [(9, width, draw.pick([4, 8])) for width in widths])
    features, samples = draw.pick([[0, 1], [1], [1, 0, 1]]), draw.extent()
    lengths = draw.rng.integers(0, 5, (len(features), samples))
    bags = model.bags(lengths, features, draw.pick([np.int32, np.int64]))
    layouts = [draw.pick(["dense", "stepped"]) for _ in bags]
    inputs = dict(zip(Lookup.operands, map(Array, bags, layouts), strict=False))
    if mode == "sum" and draw.chance(0.7):
        inputs["weights"] = draw.array(bags[0].shape, dtypes=FLOATS)
    shape = model.expected(*bags, None, mode, features).shape[1:]
    options = {"mode": mode, "features": features, "dtype": draw.pick(FLOATS).name}
    return draw.layer(Lookup, inputs, shape, options, model=model, tables=model.tables())


FAMILIES = {
    "one_input": partial(_operator, formulas.ONE_INPUT),
    "several_inputs": partial(_operator, formulas.SEVERAL_INPUTS),
    "several_outputs": partial(_operator, formulas.SEVERAL_OUTPUTS),
    "along": partial(_operator, formulas.ALONG),
    "linear": _linear,
    "matmul": _matmul,
    "conv2d": partial(_conv2d, "direct"),
    "conv2d_fft": partial(_conv2d, "fft"),
    "max_pool2d": partial(_pool, "max_pool2d"),
    "avg_pool2d": partial(_pool, "avg_pool2d"),
    "lookup": _lookup,
}


def random_call(family, seed):
    return FAMILIES[family](Draw(np.random.default_rng([seed, *family.encode()])), seed)
