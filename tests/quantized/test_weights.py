"""Making, reading and storing a `QuantizedWeight`."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import actop
from actop import QuantizedWeight


def steps_of(weight, bits, size):
    groups = np.split(weight.astype("f8"), range(size or 2**30, weight.shape[1], size or 1), 1)
    return np.hstack([np.ptp(g, 1, keepdims=True).repeat(g.shape[1], 1) for g in groups]) / (
        2**bits - 1
    )


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("inputs", "size"), [(64, 32), (75, 16), (130, 48), (7, 32), (99, None)])
def test_quantize_is_within_a_step(kind, rng, bits, inputs, size):
    values = rng.standard_normal((9, inputs), np.float32)
    weight = QuantizedWeight.quantize(kind.send(values), bits, size)
    assert (weight.shape, weight.bits, weight.group_size) == ((9, inputs), bits, size)
    assert weight.device == ("cpu" if kind.name == "numpy" else "cuda:0")
    assert (abs(weight.dequantize() - values) <= 0.6 * steps_of(values, bits, size)).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("factor", "offset"), [(1e-12, 0), (1e20, 0), (0.01, 100), (0, 0.1), (0, 0)]
)
def test_groups_that_float16_cannot_hold(rng, bits, factor, offset):
    values = rng.standard_normal((5, 64), np.float32)
    values[4, 32:] = values[4, 32:] * factor + offset
    error = abs(QuantizedWeight.quantize(values, bits).dequantize() - values)
    assert (error <= steps_of(values, bits, 32) + np.spacing(abs(values))).all()


def test_any_layout_and_container_gives_the_same_codes(rng):
    values = rng.standard_normal((6, 40)).astype("f2").astype("f4")
    expected = QuantizedWeight.quantize(values).dequantize()
    tensor = torch.tensor(values).half().requires_grad_()
    for other in (np.asfortranarray(values), values.astype(">f4"), values.astype("f2"), tensor):
        np.testing.assert_array_equal(QuantizedWeight.quantize(other).dequantize(), expected)


def test_memory(rng):
    values = rng.standard_normal((4096, 2048), np.float32)
    x = values[:40].copy()
    for rows in (1, 40):
        actop.linear.backward(1.0, x[:rows], QuantizedWeight.quantize(values[:64]))
    tracemalloc.start()
    weight = QuantizedWeight.quantize(values)
    for rows in (1, 40):
        actop.linear.backward(1.0, x[:rows], weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert weight.nbytes == values.size * 5 // 8
    assert peak < weight.nbytes + values.nbytes / 4


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(("inputs", "size"), [(96, 48), (100, 32), (33, 33), (200, 128)])
@pytest.mark.parametrize("bits", [4, 8])
def test_from_codes_loses_nothing(rng, bits, inputs, size, dtype):
    codes = rng.integers(2**bits, size=(3, inputs), dtype=np.uint8)
    scale, bias = rng.standard_normal((2, 3, -(-inputs // size))).astype(dtype)
    weight = QuantizedWeight.from_codes(codes, scale, bias, bits)
    scale, bias = (each.astype("f4").repeat(size, 1)[:, :inputs] for each in (scale, bias))
    np.testing.assert_array_equal(weight.dequantize(), codes * scale + bias, strict=True)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q8_0"])
@pytest.mark.parametrize("size", [1, 2e4])
def test_from_gguf_loses_nothing(rng, name, size):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    data = gguf.quants.quantize(
        rng.uniform(-size, size * (4 if "0" in name else 1), (5, 96)).astype("f4"), kind
    )
    for given in (name, kind):
        weight = QuantizedWeight.from_gguf(data, given)
        np.testing.assert_array_equal(weight.dequantize(), gguf.quants.dequantize(data, kind))


def test_rows_by_index(kind, rng):
    weight = QuantizedWeight.quantize(kind.send(rng.standard_normal((9, 50), np.float32)), 4, 16)
    values, ids = weight.dequantize(), np.array([[3, -1], [0, 3]])
    for index in (2, -9, ids, [1, 4], slice(2, 7, 2), ids[:0]):
        np.testing.assert_array_equal(weight[index], values[index], strict=True)
    np.testing.assert_array_equal(kind.fetch(weight[kind.send(ids)]), values[ids], strict=True)
    assert torch.equal(weight.to("cpu")[torch.tensor(ids)], torch.tensor(values[ids]))
    with pytest.raises(IndexError, match="9"):
        weight[kind.send(np.array([0, 9]))]


def test_copies(kind, rng):
    weight = QuantizedWeight.quantize(kind.send(rng.standard_normal((9, 50), np.float32)), 8, None)
    for other in (
        pickle.loads(pickle.dumps(weight)),
        copy.deepcopy(weight),
        weight.to("cpu").to(weight.device),
    ):
        assert (repr(other), other.device) == (repr(weight), weight.device)
        np.testing.assert_array_equal(other.dequantize(), weight.dequantize())
    with pytest.raises(ValueError, match="later actop"):
        weight.__setstate__(weight.__getstate__() | {"format_version": 2})


ONES, CODES = np.ones((2, 64), "f4"), np.ones((2, 64), "u1")
PAIRS = ONES[:, :2], ONES[:, :2]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("quantize", (ONES * [[1], [np.nan]],), "row 1 of the weight holds NaN"),
        ("quantize", (ONES * [[np.inf], [1]],), "row 0 of the weight holds NaN or infinity"),
        ("quantize", (ONES.cumsum(1) * 1e-12 + np.float64(0.1),), "float32 cannot hold"),
        ("quantize", (ONES, 3), "bits must be 4 or 8"),
        ("quantize", (ONES, 4, 24), "multiple of 16"),
        ("quantize", (ONES, 4, 0), "multiple of 16"),
        ("quantize", (ONES[0],), "two axes"),
        ("quantize", (ONES[:, :0],), "at least one input"),
        ("from_codes", (CODES * 16, *PAIRS), "from 0 to 15 to fit 4 bits, not 16"),
        ("from_codes", (-CODES.astype("i1"), *PAIRS, 8), "not -1"),
        ("from_codes", (CODES, ONES[:, :3], ONES[:, :3]), "do not make 3 groups"),
        ("from_codes", (CODES, ONES[:1, :2], ONES[:1, :2]), r"must both be \(2, groups\)"),
        ("from_codes", (CODES, ONES[:, :2], ONES[:, :1]), r"must both be \(2, groups\)"),
        ("from_codes", (CODES, *PAIRS, 4, 16), "do not make 2 groups of 16"),
        ("from_codes", (CODES, PAIRS[0] * np.nan, PAIRS[1]), "NaN"),
        ("from_gguf", (CODES, "Q4_K"), "must be one of Q4_0, Q4_1, Q8_0"),
        ("from_gguf", (CODES, "Q4_0"), "blocks of 18 bytes"),
        ("from_gguf", (CODES[:, :34] * 255, "Q8_0"), "NaN"),
    ],
)
def test_refusals(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(QuantizedWeight, method)(*arguments)
