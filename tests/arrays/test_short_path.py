"""Ordinary calls are planned once, and a plan never serves a call that it does not fit."""

import copy
import inspect
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import actop
from actop.operator import bind
from tests.support import assert_same_bits, python_frames

INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
product = actop.activation(lambda x, w: x * w)


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def send(request):
    return np.array if request.param == "numpy" else lambda a: torch.tensor(a, device=request.param)


def fetch(array):
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else array


def is_short(call):
    """Whether the call runs no Python of actop's but, at most, the operator's own method."""
    return set(python_frames(call)) <= {"call", "_key", "is_dynamo_compiling", "<lambda>"}


@pytest.mark.parametrize(
    "kind", [float, int, bool, np.float16, np.float32, np.int8, ml_dtypes.bfloat16]
)
def test_a_number_as_an_input(kind, send):
    if kind is ml_dtypes.bfloat16 and send is not np.array:
        pytest.skip("no real number, to Python")
    x = send(np.arange(300, dtype=np.float32))
    for first in (True, False):
        product(x, kind(1)) if first else product(kind(1), x)
        for number in map(kind, (3, 0)):
            arguments = (x, number) if first else (number, x)
            assert is_short(lambda arguments=arguments: product(*arguments))
            assert_same_bits(fetch(product(*arguments)), fetch(x) * np.float32(number))


def test_numbers_of_other_types_get_other_plans():
    x = np.ones(9, np.float32)
    for _ in range(2):
        assert [product(x, n).dtype for n in (2.0, np.float64(2), np.int64(2), 2)] == list("fddf")
        assert product(x * 1e-10, 1e39).tolist() == pytest.approx([1e29] * 9)
        with pytest.raises(ValueError, match="too large"):
            product(x, 10**400)


def test_a_number_under_autograd(device):
    x = torch.randn(9, device=device, dtype=torch.float64, requires_grad=True)
    for function in (lambda x: actop.prelu(x, 0.25), lambda x: actop.swiglu(np.float32(2), x)):
        assert torch.autograd.gradcheck(
            function, [x], check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(function, [x])
        assert "execute" not in python_frames(lambda function=function: function(x))
    with pytest.raises(TypeError, match=r"takes \(x, weight\), got 1"):
        actop.prelu(x)
    with pytest.raises(TypeError, match="weight must be a tensor"):
        actop.prelu(x, np.ones(9))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_converted_in_registers(dtype, send, rng):
    whole = np.frombuffer(rng.bytes(8 * 37 * 74), "uint8" if dtype == "bool" else dtype)
    whole = (
        (whole[: 37 * 74] % 2 if dtype == "bool" else whole[: 37 * 74])
        .astype(dtype)
        .reshape(37, 74)
    )
    x, labels = send(np.ones((37, 37))), send(whole)
    for index in (np.s_[:, :37], np.s_[:, ::2], np.s_[:, :1], np.s_[0, :37]):
        assert np.array_equal(
            fetch(product(x, labels[index])), np.broadcast_to(whole[index].astype(float), (37, 37))
        )
        assert is_short(lambda view=labels[index]: product(x, view))


def test_any_byte_but_zero_is_true():
    assert product(np.ones(3), np.array([0, 1, 200], np.uint8).view(bool)).tolist() == [0, 1, 1]


def test_integer_tensors_follow_the_default_dtype():
    labels = torch.arange(5)
    assert actop.tanh(labels).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert actop.tanh(labels).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert product.backward(labels, labels.half(), labels)[1].dtype == torch.float16


def test_parts_of_one_buffer(send, rng):
    start = rng.normal(size=(6, 20))
    for _ in range(2):
        for shift in (10, 3, 0):  # apart, overlapping and in place: only the distance differs
            buffer = send(start)
            x, out = buffer[:, :10], buffer[:, shift : shift + 10]
            assert np.array_equal(fetch(actop.relu(x, out=out)), start[:, :10].clip(0))
            assert is_short(lambda x=x, out=out: actop.relu(x, out=out))
        x, buffer = send(start[:, :10]), send(start)
        product.backward(x, x, x + 1, out=(buffer[:, :10], buffer[:, 10:]))
        assert np.array_equal(fetch(buffer), np.hstack([fetch(x * (x + 1)), fetch(x * x)]))
        with pytest.raises(ValueError, match="overlap each other"):
            product.backward(x, x, x + 1, out=(buffer[:, :10], buffer[:, 9:19]))


@pytest.mark.parametrize("small", [(5,), (3, 1), (1, 3, 5), (1,), (), (-1, 1, 1)], ids=str)
def test_a_new_batch_size_needs_no_new_plan(small, send, rng):
    costly = actop.activation(lambda x, w: x * np.sqrt(1 + w * w) ** 4 + w * (w + 1) * (w + 2))
    for size in range(1, 200):
        x = rng.normal(size=(size, 3, 5))
        w = rng.normal(size=[size if extent == -1 else extent for extent in small])
        expected = x * (1 + w * w) ** 2 + w * (w + 1) * (w + 2)
        np.testing.assert_allclose(
            fetch(costly(send(x), send(w))), expected, rtol=1e-12, atol=1e-12
        )
    assert len(bind(costly, "forward", {}).plans) == 26  # four sizes in each octave


SHAPES = st.lists(st.sampled_from([1, 2, 8, 9, 32, 35]), max_size=3)


@settings(max_examples=400)
@given(SHAPES, st.data())
def test_earlier_plans_never_change_a_result(shape, data):
    """All examples share one operator, and so meet each other's plans."""
    rng = np.random.default_rng(0)

    def operand():
        own = [n if data.draw(st.booleans()) else 1 for n in shape]
        return rng.integers(-3, 4, own[data.draw(st.integers(0, len(own))) :]).astype(float)

    x, w = operand(), operand()
    y = product(x, w)
    assert_same_bits(y, x * w)
    for gradient, own, other in zip(product.backward(y, x, w), (x, w), (w, x), strict=True):
        assert np.array_equal(gradient, torch.as_tensor(y * other).sum_to_size(np.shape(own)))


def test_a_numpy_number_as_a_parameter():
    x = -np.ones(3)
    for slope in (np.float32(0.5), np.float64(0.25), np.int8(2)):
        assert actop.leaky_relu(x, negative_slope=slope).tolist() == [-slope] * 3
        assert is_short(lambda slope=slope: actop.leaky_relu(x, negative_slope=slope))


@pytest.mark.parametrize("name", ["forward", "backward", "backward_from_output"])
def test_a_method_enters_no_python_frame_and_is_still_a_method(name, rng):
    method, x = getattr(actop.tanh, name), rng.normal(size=9)
    arrays, out = (x,) if name == "forward" else (x, x), np.empty(9)
    expected = getattr(actop.Operator, name)(actop.tanh, *arrays)
    for _ in range(2):
        assert_same_bits(method(*arrays), expected)
        assert method(*arrays, out=out) is out
        assert_same_bits(out, expected)
    assert set(python_frames(lambda: (method(*arrays), method(*arrays, out=out)))) <= {"<lambda>"}
    assert (method.__self__, method.__name__) == (actop.tanh, name)
    assert method.__doc__ == getattr(actop.Operator, name).__doc__
    assert list(inspect.signature(method).parameters) == ["arrays", "out", "accumulate", "keywords"]
    assert pickle.loads(pickle.dumps(method)) == copy.deepcopy(method) == method


def test_a_subclass_keeps_its_own_methods():
    class Doubled(actop.Operator):
        def backward(self, *arrays, **keywords):
            return 2 * super().backward(*arrays, **keywords)

    square, x = Doubled(lambda x: x * x), np.arange(3.0)
    for _ in range(3):
        assert square(x).tolist() == [0, 1, 4]
        assert square.backward(np.ones(3), x).tolist() == [0, 4, 8]


def test_the_limit_on_operands():
    def total_of(count):
        names = ", ".join(f"x{index}" for index in range(count))
        return actop.activation(eval(f"lambda {names}: sum([{names}])"))(*[np.ones(2)] * count)

    assert total_of(100).tolist() == [100, 100]
    with pytest.raises(ValueError, match="may have 256 arrays"):
        total_of(257)
