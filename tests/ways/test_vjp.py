"""`vjp` on every operator, and `wrt` and `out` on every backward."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from tests.layers.reference import FLOATS, draw, eps, wide
from tests.support import assert_same_bits
from tests.ways.calls import Array
from tests.ways.formulas import FORMULAS, blend, cell
from tests.ways.ways import as_tuple

REFUSED = TypeError, ValueError


def sent(kind, rng, *shapes, dtype=np.float64):
    return [kind.send(each) for each in draw(rng, dtype, *shapes)]


def assert_same(kind, found, expected):
    assert type(found) is type(expected)
    for ours, theirs in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert type(ours) is type(theirs)
        if theirs is not None:
            assert_same_bits(kind.fetch(ours), kind.fetch(theirs))


def assert_close(kind, found, expected, dtype=np.float64):
    """Computed in float64, and rounded once to `dtype`."""
    for ours, exact in zip(as_tuple(found), as_tuple(expected), strict=True):
        ours = kind.fetch(ours)
        assert (ours.dtype, ours.shape) == (dtype, exact.shape)
        np.testing.assert_allclose(
            wide(ours), exact, eps(dtype), 1e-7 if ours.itemsize == 2 else 1e-12
        )


def by_autograd(kind, function, dy, *arrays):
    def tensor(array):
        return torch.from_numpy(wide(kind.fetch(array)))

    leaves = [tensor(each).requires_grad_() for each in arrays]
    found = torch.autograd.grad(function(*leaves), leaves, [*map(tensor, as_tuple(dy))])
    return tuple(each.numpy() for each in found)


@pytest.mark.parametrize("name", FORMULAS)
def test_every_operator_has_vjp(name, rng):
    operator, reference, names, choices = FORMULAS[name]
    parameters = {key: values[-1] for key, values in choices.items()}
    inputs = draw(rng, float, *[(3, 5)] * len(names))
    y, backward = operator.vjp(*inputs, **parameters)
    dys = draw(rng, float, *[each.shape for each in as_tuple(y)])
    found = backward(tuple(dys) if isinstance(y, tuple) else dys[0])

    leaves = [torch.from_numpy(each).requires_grad_() for each in inputs]
    ys = as_tuple(reference(*leaves, **parameters))
    gradients = torch.autograd.grad(ys, leaves, [*map(torch.from_numpy, dys)])
    for ours, theirs in zip((*as_tuple(y), *as_tuple(found)), (*ys, *gradients), strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), 1e-12, 1e-12, strict=True)


# Each takes an array of the result's shape, and a row.
CALLS = {
    "one input": lambda x, row: (actop.elu, [x], {"alpha": 0.5}),
    "a broadcast input": lambda x, row: (actop.swiglu, [x, row], {}),
    "a number": lambda x, row: (actop.swiglu, [x, 2.0], {}),
    "keyword inputs": lambda x, row: (actop.swiglu, [], {"up": row, "gate": x}),
    "a default left out": lambda x, row: (blend, [x, row], {"power": 2}),
    "a default passed": lambda x, row: (blend, [x, row], {"share": row}),
    "a default skipped": lambda x, row: (actop.layer_norm, [x], {"bias": row, "axis": 0}),
    "several outputs": lambda x, row: (cell, [x, row, x], {}),
    "a slope": lambda x, row: (actop.elu.grad(), [x], {"alpha": 0.5}),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operators_vjp_returns_what_backward_does(name, kind, rng):
    x, row, dy = sent(kind, rng, (3, 5), (5,), (3, 5))
    operator, inputs, keywords = CALLS[name](x, row)
    y, backward = operator.vjp(*inputs, **keywords)
    assert_same(kind, y, operator(*inputs, **keywords))
    for own in [(dy, x), (dy, 0.5)] if isinstance(y, tuple) else [dy, 0.5]:
        assert_same(kind, backward(own), operator.backward(own, *inputs, **keywords))


@pytest.mark.parametrize("wrt", [None, "up", 0, ("up",), ("up", "gate"), [1, 0]], ids=str)
def test_an_operators_wrt(wrt, kind, rng):
    dy, *inputs = sent(kind, rng, (3, 5), (3, 5), (5,))
    found = actop.swiglu.vjp(*inputs)[1](dy, wrt=wrt)
    assert_same(kind, found, actop.swiglu.backward(dy, *inputs, wrt=wrt))


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "softmax"])
def test_an_operators_vjp_keeps_its_tails(name, kind):
    """A slope from the rounded result would be 0 at 30."""
    operator, x = actop.get(name), kind.send(np.array([-1, 0, 30], np.float32))
    _, backward = operator.vjp(x)
    assert_same(kind, backward(x), operator.backward(x, x))


def test_an_operators_out_and_accumulate(kind, rng):
    dy, gate, up, dup = sent(kind, rng, (3, 5), (3, 5), (5,), (5,))
    exact = by_autograd(kind, lambda gate, up: F.silu(gate) * up, dy, gate, up)
    _, backward = actop.swiglu.vjp(gate, up)

    found = backward(dy, out=(None, dup))
    assert found[1] is dup
    assert_close(kind, found, exact)
    assert backward(dy, wrt="up", out=dup, accumulate=True) is dup
    assert_close(kind, dup, 2 * exact[1])
    (narrow,) = sent(kind, rng, (3, 5), dtype=np.float16)
    assert backward(dy, wrt="gate", out=narrow) is narrow
    assert_close(kind, narrow, exact[0], np.float16)
    assert backward(dy, wrt="gate", out=dy) is dy
    assert_close(kind, dy, exact[0])


def test_each_vjp_has_its_own_inputs_and_parameters(kind, rng):
    dy, *xs = sent(kind, rng, (5,), (5,), (5,))
    calls = [*zip(xs, (0.5, 2.0), strict=True)]
    backwards = [actop.elu.vjp(x, alpha=alpha)[1] for x, alpha in calls]
    for backward, (x, alpha) in [*zip(backwards, calls, strict=True)] * 2:
        assert_same(kind, backward(dy), actop.elu.backward(dy, x, alpha=alpha))


def test_an_operator_with_a_parameter_named_wrt():
    scaled = actop.activation(lambda x, *, wrt=1.0: x * wrt)
    y, backward = scaled.vjp(np.ones(3), wrt=3.0)
    assert y.tolist() == backward(np.ones(3)).tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    "keywords",
    [
        {"wrt": "down"},
        {"wrt": ("up", "up")},
        {"accumulate": True},
        {"out": np.zeros(5)},
        {"wrt": "up", "out": np.zeros(4)},
    ],
    ids=["unknown", "twice", "nothing to add to", "too few", "shape"],
)
def test_an_operators_vjp_refuses_what_backward_does(keywords):
    x = np.ones(5)
    with pytest.raises(REFUSED) as expected:
        actop.swiglu.backward(x, x, x, **keywords)
    _, backward = actop.swiglu.vjp(x, x)
    with pytest.raises(expected.type):
        backward(x, **keywords)


@pytest.mark.parametrize("name", ["gelu", "softmax", "linear", "matmul", "conv2d"])
def test_vjp_takes_no_out(name):
    x = np.ones((1, 1, 1, 1) if name == "conv2d" else (2, 2))
    inputs, out = [x] * (1 if name in FORMULAS else 2), np.zeros_like(x)
    vjp = getattr(actop, name).vjp
    with pytest.raises(TypeError, match="out"):
        vjp(*inputs, out=out)
    assert not out.any()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_operators_vjp_inside_torch_compile(backend, device):
    def step(dy, x, row, total):
        y, backward = blend.vjp(x, other=row, power=2)
        backward(dy, wrt="other", out=total, accumulate=True)
        normed, of_norm = actop.layer_norm.vjp(y, row)
        return normed, backward(of_norm(dy, wrt="x")), cell.vjp(x, row, x)[1]((dy, 1.0))

    def plainly(dy, x, row, total):
        blend.backward(dy, x, row, power=2, wrt="other", out=total, accumulate=True)
        y = blend(x, row, power=2)
        inner = actop.layer_norm.backward(dy, y, row, wrt="x")
        outer = blend.backward(inner, x, row, power=2)
        return actop.layer_norm(y, row), outer, cell.backward((dy, 1.0), x, row, x)

    torch.compiler.reset()
    inputs = [torch.randn(s, dtype=torch.float64, device=device) for s in ((3, 5), (3, 5), (5,))]
    ours, theirs = inputs[2].clone(), inputs[2].clone()
    found = torch.compile(step, fullgraph=True, backend=backend)(*inputs, ours)
    torch.testing.assert_close((found, ours), (plainly(*inputs, theirs), theirs))


def test_autograd_goes_through_an_operators_vjp(device):
    x = torch.randn(5, dtype=torch.float64, device=device, requires_grad=True)
    y, backward = actop.tanh.vjp(x)
    slope = 1 - x.tanh() ** 2
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], slope)
    torch.testing.assert_close(torch.autograd.grad(backward(1.0).sum(), x)[0], -2 * y * slope)


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize(
    "vjp",
    [
        lambda a, b: actop.swiglu.vjp(a, b),
        lambda a, b: actop.swiglu.vjp(gate=a, up=b),
        lambda a, b: actop.layer_norm.vjp(a, bias=b),
        lambda a, b: actop.matmul.vjp(a, b),
        lambda a, b: actop.linear.vjp(a, a, activation=partial(actop.swiglu, up=b)),
    ],
    ids=["positional", "keywords", "along", "matmul", "a further input"],
)
def test_a_tensor_changed_since_vjp(vjp, changed, device):
    inputs = [torch.randn(3, 3, device=device) for _ in range(2)]
    y, backward = vjp(*inputs)
    backward(y)
    inputs[changed][0].add_(1)
    with pytest.raises(ValueError, match="in place"):
        backward(y)


def test_vjp_of_inference_tensors(device):
    """They have no version counter."""
    with torch.inference_mode():
        x = torch.randn(5, dtype=torch.float64, device=device)
        torch.testing.assert_close(actop.tanh.vjp(x)[1](x), x / x.cosh() ** 2)


class Subject:
    """A layer's call in which every array but the bias has one shape, so that any two can alias."""

    def __init__(self, name, kind, rng):
        self.name, self.kind, self.rng = name.split()[0], kind, rng
        self.layer = getattr(actop, self.name)
        self.shape = (3, 3, 3, 3) if self.name == "conv2d" else (6, 6)
        self.options = {
            "linear": {},
            "matmul": {"scale": -0.5},
            "conv2d": {"padding": 1},
            "conv2d fft": {"padding": 1, "method": "fft"},
        }[name]
        self.defaults = ("a", "b") if name == "matmul" else ("x", "weight", "bias")
        self.names = (*self.defaults, *["residual"] * (name != "matmul"), "up")
        self.redraw()

    def redraw(self):
        self.arrays = {each: self.new(each) for each in ("dy", *self.names)}

    def new(self, name, dtype=np.float64):
        shape = self.shape[:1] if name == "bias" else self.shape
        return sent(self.kind, self.rng, shape, dtype=dtype)[0]

    def drop(self, *names):
        self.names = tuple(each for each in self.names if each not in names)

    def sums(self, a, b, bias=None, residual=0):
        if self.name == "matmul":
            return -0.5 * a @ b
        return (F.linear if self.name == "linear" else partial(F.conv2d, padding=1))(
            a, b, bias
        ) + residual

    def exact(self, wrt, activation=lambda z, up: F.silu(z) * up):
        def function(*tensors):
            named = dict(zip(self.names, tensors, strict=True))
            if "up" not in named:
                return self.sums(*tensors[:2], **dict([*named.items()][2:]))
            up = named.pop("up")
            return activation(self.sums(*tensors[:2], **dict([*named.items()][2:])), up)

        found = by_autograd(self.kind, function, *map(self.arrays.get, ("dy", *self.names)))
        return tuple(found[self.names.index(name)] for name in wrt)

    def backward(self, through, activation=lambda up: partial(actop.swiglu, up=up)):
        """A function of `wrt` and `out`."""
        keywords = {name: self.arrays[name] for name in self.names} | self.options
        if "up" in keywords:
            keywords["activation"] = activation(keywords.pop("up"))
        if through == "vjp":
            return partial(self.layer.vjp(**keywords)[1], self.arrays["dy"])
        return partial(self.layer.backward, self.arrays["dy"], **keywords)


@pytest.fixture(params=["linear", "matmul", "conv2d", "conv2d fft"])
def subject(request, kind, rng):
    return Subject(request.param, kind, rng)


@pytest.fixture(params=["vjp", "backward"])
def through(request):
    return request.param


def assert_written(subject, found, outs, expected):
    assert type(found) is tuple
    for gradient, out, exact in zip(found, outs, expected, strict=True):
        assert out is None or gradient is out
        assert_close(subject.kind, gradient, exact)


def test_a_layers_out(subject, through):
    backward, names = subject.backward(through), subject.defaults
    for is_given in itertools.product([True, False], repeat=len(names)):
        outs = tuple(subject.new(n) if g else None for n, g in zip(names, is_given, strict=True))
        assert_written(subject, backward(out=outs), outs, subject.exact(names))


def test_a_layers_out_follows_wrt(subject, through):
    backward = subject.backward(through)
    for name in subject.names:
        out = subject.new(name)
        assert backward(wrt=name, out=out) is out
        assert_close(subject.kind, out, subject.exact([name]))
    for wrt in (subject.names[::-1], subject.names[1:2]):
        outs = tuple(map(subject.new, wrt))
        assert_written(subject, backward(wrt=wrt, out=outs), outs, subject.exact(wrt))


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        *zip(FLOATS, ["dense", "stepped", "transposed", "reversed"], strict=True),
        (np.float64, "channels last"),
    ],
)
def test_a_layers_out_of_any_dtype_and_layout(subject, dtype, layout):
    kind, wrt = subject.kind, subject.names
    expected = subject.exact(wrt)
    blanks = [Array(np.full(each.shape, np.nan, dtype), layout) for each in expected]
    outs = tuple(each.sent(kind.send, kind.name) for each in blanks)
    found = subject.backward("vjp")(wrt=wrt, out=outs)
    assert list(map(id, found)) == list(map(id, outs))
    assert_close(kind, outs, expected, dtype)


@pytest.mark.parametrize("is_bare", [False, True], ids=["activated", "bare"])
def test_a_layers_out_may_be_dy_or_any_input(subject, through, is_bare):
    """Without an activation, the products read `dy` itself."""
    if is_bare:
        subject.drop("up")
    wrt = subject.names
    alike = [name for name in wrt if name != "bias"]
    targets = ["dy", *alike]
    for shift in range(len(targets)):
        subject.redraw()
        places = dict(zip(alike, targets[shift:] + targets[:shift], strict=False))
        outs = tuple(subject.arrays[places.get(name, name)] for name in wrt)
        expected = subject.exact(wrt)
        assert_written(subject, subject.backward(through)(wrt=wrt, out=outs), outs, expected)


@pytest.mark.parametrize("is_bare", [False, True], ids=["activated", "bare"])
def test_a_layers_out_may_overlap_in_part(subject, is_bare):
    if is_bare:
        subject.drop("up")
    rows, *rest = subject.shape
    first, second = subject.defaults[:2]
    for written, read in itertools.product([first, second], ["dy", first, second]):
        subject.redraw()
        (memory,) = sent(subject.kind, subject.rng, (rows + 1, *rest))
        subject.arrays[read] = memory[:-1]
        outs = tuple(memory[1:] if name == written else None for name in subject.defaults)
        expected = subject.exact(subject.defaults)
        assert_written(subject, subject.backward("vjp")(out=outs), outs, expected)


@pytest.mark.parametrize("name", ["linear", "conv2d"])
@pytest.mark.parametrize("read", ["dy", "x", "weight"])
def test_dbias_may_be_written_into_what_the_products_read(name, read, kind, rng):
    subject = Subject(name, kind, rng)
    subject.drop("up")
    outs = None, None, subject.arrays[read][(1,) * (len(subject.shape) - 1)]
    expected = subject.exact(subject.defaults)
    assert_written(subject, subject.backward("vjp")(out=outs), outs, expected)


def test_a_layers_outs_may_share_a_buffer(subject):
    """As the gradients of a model do, in one flat array."""
    rows, *rest = subject.shape
    (memory,) = sent(subject.kind, subject.rng, (2 * rows, *rest))
    wrt, outs = subject.defaults[:2], (memory[:rows], memory[rows:])
    assert_written(subject, subject.backward("vjp")(wrt=wrt, out=outs), outs, subject.exact(wrt))


def test_a_layer_refuses_a_bad_out_before_it_writes(subject, through):
    kind, (rows, *rest) = subject.kind, subject.shape
    memory, good, other = sent(kind, subject.rng, (rows + 1, *rest), subject.shape, subject.shape)
    whole = kind.send(np.zeros(subject.shape, np.int64))
    (padded,) = sent(kind, subject.rng, (1, *subject.shape))
    foreign = torch.zeros(subject.shape) if kind.name == "numpy" else np.zeros(subject.shape)
    watched = memory, good, other, whole, padded
    before = [kind.fetch(each).copy() for each in watched]
    backward, both = subject.backward(through), subject.defaults[:2]
    for keywords in [
        {"wrt": both, "out": (good, good)},
        {"wrt": both, "out": (memory[1:], memory[:-1])},
        {"wrt": (both[0], "up"), "out": (good, good)},
        {"wrt": both, "out": (good, memory)},
        {"wrt": both, "out": (good, padded)},
        {"wrt": ("up", both[0]), "out": (good, memory)},
        {"wrt": both, "out": (good, whole)},
        {"wrt": both, "out": (good, foreign)},
        {"wrt": both, "out": (good,)},
        {"wrt": both, "out": (good, other, None)},
        {"wrt": both, "out": good},
        {"wrt": both[0], "out": (good, other)},
        {"wrt": (both[0], "down"), "out": (good, other)},
        {"out": good},
        {"out": (good, other, None, None)},
    ]:
        with pytest.raises(REFUSED):
            backward(**keywords)
        for array, old in zip(watched, before, strict=True):
            np.testing.assert_array_equal(kind.fetch(array), old)
    assert backward(wrt=both, out=(good, other))[0] is good


@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_no_out_for_a_gradient_that_does_not_exist(name, through, kind, rng):
    subject = Subject(name, kind, rng)
    subject.drop("bias", "residual")
    backward, (dx, dbias, dresidual) = (
        subject.backward(through),
        map(subject.new, ("x", "bias", "x")),
    )
    before = kind.fetch(dx).copy()
    for keywords in [
        {"out": (dx, None, dbias)},
        {"wrt": "bias", "out": dbias},
        {"wrt": ("x", "residual"), "out": (dx, dresidual)},
    ]:
        with pytest.raises(REFUSED):
            backward(**keywords)
    np.testing.assert_array_equal(kind.fetch(dx), before)
    *found, missing = backward(out=(dx, None, None))
    assert missing is None
    assert_written(subject, tuple(found), (dx, None), subject.exact(("x", "weight")))


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,), ()),
        ((5,), (2, 5, 3), (2, 3)),
        ((2, 1, 4, 5), (3, 5, 2), (2, 3, 4, 2)),
        ((4, 5), (0, 5, 2), (0, 4, 2)),
        ((4, 5), (5, 0), (4, 0)),
    ],
    ids=["vectors", "a vector and a batch", "two batches", "no batches", "no columns"],
)
def test_matmuls_out_for_operands_of_every_shape(shapes, kind, rng):
    a, b, dy = sent(kind, rng, *shapes)
    outs = tuple(sent(kind, rng, *shapes[:2]))
    found = actop.matmul.backward(dy, a, b, out=outs)
    assert list(map(id, found)) == list(map(id, outs))
    assert_close(kind, outs, by_autograd(kind, torch.matmul, dy, a, b))


@pytest.mark.parametrize("axes", ["all", "last", "first", "none"])
def test_wrt_names_a_further_input(subject, through, axes):
    shape = subject.shape
    column = shape[0], *[1] * len(shape[1:])
    own = {"all": shape, "last": shape[-1:], "first": column, "none": ()}[axes]
    (subject.arrays["up"],) = sent(subject.kind, subject.rng, own)
    backward, first = subject.backward(through), subject.defaults[0]
    assert_close(subject.kind, backward(wrt=(first, "up")), subject.exact((first, "up")))
    for name in ("up", "activation.up"):
        found = backward(wrt=name)
        assert not isinstance(found, tuple)
        assert_close(subject.kind, found, subject.exact(["up"]))
    assert_close(subject.kind, backward(), subject.exact(subject.defaults))


def test_a_further_inputs_gradient_has_its_dtype(subject):
    subject.arrays["up"] = subject.new("up", np.float16)
    found = subject.backward("vjp")(wrt="up")
    assert_close(subject.kind, found, subject.exact(["up"]), np.float16)


def test_a_further_input_with_the_name_of_an_operand(subject, through):
    def prelu(z, weight):
        return torch.where(z > 0, z, weight * z)

    backward = subject.backward(through, lambda up: partial(actop.prelu, weight=up))
    (exact,) = subject.exact(["up"], prelu)
    assert_close(subject.kind, backward(wrt="activation.weight"), exact)
    if subject.name == "matmul":  # which has no weight of its own
        assert_close(subject.kind, backward(wrt="weight"), exact)
    else:
        found = backward(wrt=("activation.weight", "weight"))
        assert_close(subject.kind, found, subject.exact(("up", "weight"), prelu))


def test_several_further_inputs_of_a_plain_function(kind, rng):
    def affine(z, gain, bias, *, power=1):
        return np.tanh(z) ** power * gain + bias

    def stock(x, weight, gain, bias):
        return (x @ weight.T).tanh() ** 2 * gain + bias

    dy, x, weight, gain, bias = sent(kind, rng, (4, 3), (4, 5), (3, 5), (4, 1), (3,))
    activation = partial(affine, bias=bias, power=2, gain=gain)
    _, backward = actop.linear.vjp(x, weight, activation=activation)
    found = backward(dy, wrt=("x", "weight", "gain", "activation.bias"))
    assert_close(kind, found, by_autograd(kind, stock, dy, x, weight, gain, bias))
    assert backward(dy, wrt="bias") is None  # the layer's own, which it was not given


@pytest.mark.parametrize(
    "wrt",
    [
        "gate",
        "activation.gate",
        "activation.x",
        "approximate",
        "activation.",
        ("up", "activation.up"),
    ],
    ids=str,
)
def test_wrt_refuses_what_is_no_further_input(wrt):
    x = np.ones((2, 2))
    _, backward = actop.linear.vjp(x, x, activation=partial(actop.geglu, up=x, approximate="tanh"))
    assert backward(x, wrt="up").shape == x.shape
    with pytest.raises(REFUSED, match="wrt"):
        backward(x, wrt=wrt)


def test_a_layers_out_bumps_the_version_of_a_tensor(device):
    x, weight, dx = (torch.randn(3, 3, device=device) for _ in range(3))
    y, backward = actop.linear.vjp(x, weight)
    version = dx._version
    backward(y, wrt="x", out=dx)
    assert dx._version > version
    backward(y, wrt="weight", out=weight)
    with pytest.raises(ValueError, match="in place"):
        backward(y)


@pytest.mark.parametrize("name", ["attention", "max_pool2d"])
def test_a_backward_outlives_the_transform_that_it_was_made_in(name):
    x = torch.randn(2, 3, 6, 6)
    vjp = partial(getattr(actop, name).vjp, *((x, x, x) if name == "attention" else (x, 2)))
    with torch.autograd.forward_ad.dual_level():
        y, backward = vjp()
    torch.testing.assert_close(backward(y), vjp()[1](y))
