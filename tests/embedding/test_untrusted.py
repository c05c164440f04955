"""Bad indices, offsets and arguments, and arrays as users hold them."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import actop
from tests.embedding.reference import Model, assert_close, fenced
from tests.support import assert_same_bits

SPECS = [(5, 6, 4), (9, 6, 8)]
INDICES, OFFSETS = [0, 4, 1, 8, -1, 2], [0, 2, 3, 3, 6]


@pytest.fixture
def model(rng):
    return Model(rng, SPECS)


def _changed(values, position, value):
    return np.array([*values[:position], value, *values[position + 1 :]])


@pytest.mark.parametrize("mode", ["sum", "none"])
def test_errors_name_the_fault_and_nothing_is_written(place, model, mode):
    tables, send = model.tables(place.device), place.send
    out = send(np.full((6, 6) if mode == "none" else (2, 12), 7, np.float32))
    for position, value, table in [
        (1, 5, 0),
        (0, -2, 0),
        (5, 9, 1),
        (3, 2**32, 1),
        (2, -(2**63), 0),
    ]:
        with pytest.raises(
            IndexError, match=rf"indices\[{position}\] is {value}, .* table {table},"
        ):
            tables(
                send(_changed(INDICES, position, value)),
                send(np.array(OFFSETS)),
                mode=mode,
                out=out,
            )
    for position, value, fault in [
        (0, -1, "negative"),
        (2, 1, "falling from 2"),
        (4, 7, "past the 6"),
        (0, 1, r"so indices\[:1\] are in no bag"),
        (4, 5, r"so indices\[5:\] are in no bag"),
    ]:
        with pytest.raises(ValueError, match=rf"offsets\[{position}\] is {value}, {fault}"):
            tables(
                send(np.array(INDICES)),
                send(_changed(OFFSETS, position, value)),
                mode=mode,
                out=out,
            )
    for offsets in (OFFSETS[:-1], []):
        with pytest.raises(ValueError, match=r"2·B \+ 1 offsets"):
            tables(send(np.array(INDICES)), send(np.array(offsets, int)), mode=mode, out=out)
    assert (place.fetch(out) == 7).all()


def test_offsets_without_the_end_of_the_last_bag(backend, model):
    tables = model.tables(backend.device)
    for count, offsets in [(6, [0, 2]), (6, [0]), (9000, [0, 2, 8999])]:
        with pytest.raises(ValueError, match=f"no bag: .* end with the count of indices, {count}"):
            backend.look_up(tables, np.zeros(count, int), np.array(offsets), features=[0])


def test_the_first_bad_index_is_named_by_its_table(backend, model):
    indices, offsets = model.bags([[9000], [20_000], [5]], [1, 0, 1], np.int32)
    indices[[17_000, 25_000]] = 8  # which table 1 has
    with pytest.raises(IndexError, match=r"indices\[17000\] is 8, .* table 0, which has 5 rows"):
        backend.look_up(model.tables(backend.device), indices, offsets, features=[1, 0, 1])


@st.composite
def lookups(draw):
    limits = np.iinfo(dtype := draw(st.sampled_from([np.int32, np.int64])))
    wild = st.sampled_from([limits.min, limits.max, limits.max // 2**31 * 2 + 1, -2, 2**30])
    repeats = draw(st.sampled_from([1, 1, 1, 150]))  # for bags that are shared among threads
    indices = np.tile(draw(st.lists(st.integers(-1, 10) | wild, max_size=30)), repeats)
    count = 2 * draw(st.integers(0, 4)) + 1
    offset = st.integers(-1, len(indices) + 1) | wild
    offsets = draw(st.lists(offset, min_size=count, max_size=count))
    offsets = sorted(offsets) if draw(st.booleans()) else offsets
    if draw(st.booleans()):  # so that every index is in a bag
        offsets[0], offsets[-1] = 0, len(indices)
    return indices.astype(dtype), np.array(offsets, dtype)


@pytest.mark.parametrize("mode", ["sum", "mean", "none"])
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(lookup=lookups(), at_end=st.booleans())
def test_no_input_reads_outside_an_array(backend, model, mode, lookup, at_end):
    """Here a read outside is a crash. On a GPU, run this under compute-sanitizer."""
    send = backend.send if backend.name == "cuda" else partial(fenced, at_end=at_end)
    packed = [fenced(rows, at_end=at_end) for rows in model.packed]
    tables = actop.EmbeddingTables.from_packed(packed, model.bits)
    tables = tables if backend.device == "cpu" else tables.to(backend.device)
    indices, offsets = lookup
    weights = np.linspace(-1, 2, len(indices), dtype="f4") if mode == "sum" else None
    expected = model.expected(indices, offsets, weights, mode)
    out = send(np.full(expected[0].shape, np.nan, "f4"))
    arrays = [array if array is None else send(array) for array in (indices, offsets, weights)]

    y = backend.fetch(tables(*arrays, mode=mode, check=False, out=out))
    is_rising = (offsets[:-1] <= offsets[1:]).all()
    assert np.isfinite(y).all()
    if is_rising or mode != "none":  # otherwise an index may be in the bags of two features
        assert_close(y, expected)
    first, middle, last = offsets[[0, len(offsets) // 2, -1]]
    if not is_rising or first != 0 or last != len(indices):
        with pytest.raises(ValueError, match="offsets"):
            tables(*arrays, mode=mode)
    elif (
        (indices[first:last] < -1).any()
        or (indices[first:middle] >= 5).any()
        or (indices[middle:last] >= 9).any()
    ):
        with pytest.raises(IndexError):
            tables(*arrays, mode=mode)
    else:
        assert_same_bits(backend.fetch(tables(*arrays, mode=mode)), y)


def test_no_input_confuses_long_bags_that_overlap(backend, model, rng):
    tables, indices = model.tables(backend.device), rng.integers(-3, 12, 9000)
    for offsets in ([0, 9000, -5, 2**40, 3000], [700, 8000, 256, 1300, 8800]):
        y = backend.look_up(tables, indices, np.array(offsets), mode="mean", check=False)
        assert_close(y, model.expected(indices, np.array(offsets), mode="mean"))


@pytest.mark.parametrize("layout", ["fbgemm", "torch"])
def test_no_width_reads_past_a_tables_end(layout, rng):
    specs = [(3, width, bits) for bits in (4, 8) for width in (2, 14, 18, 66, 130)]
    own = Model(rng, specs).tables()
    packed = [fenced(own.packed(table, layout)) for table in range(len(own))]
    tables = actop.EmbeddingTables.from_packed(packed, own.bits, layout)
    y = tables(np.full(len(own), 2), np.arange(len(own) + 1))
    assert np.array_equal(y[0], np.concatenate([own.dequantize(t)[2] for t in range(len(own))]))


def _unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, "u1"), 1)
    copy[...] = array
    return copy


def _read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    "held",
    [
        lambda a: np.repeat(a, 3)[::3],
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(a.dtype.newbyteorder()),
        _unaligned,
        _read_only,
        np.ndarray.tolist,
        pd.Series,
    ],
)
def test_arrays_as_users_hold_them(model, held):
    arrays = np.array(INDICES), np.array(OFFSETS, np.int32), np.arange(6.0)
    assert_same_bits(model.tables()(*map(held, arrays)), model.tables()(*arrays))


def test_strided_tensors_and_outs(device, model):
    tables = model.tables(device)
    arrays = [torch.tensor(a, device=device) for a in (INDICES, OFFSETS, [0.5, 1, 2, 3, 4, 5])]
    y, strided = tables(*arrays), [array.repeat_interleave(2)[::2] for array in arrays]
    room = torch.zeros(30, 30, device=device)
    for out in (room[1:3, 1:13], room[:12, :2].T, room[:2, :24:2]):
        room.zero_()
        assert torch.equal(tables(*strided, out=out), y)
        assert room.count_nonzero() == y.count_nonzero()
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        assert torch.equal(tables(*arrays[:2], arrays[2].to(dtype)), y)


def test_out_may_overlap_the_floats(device, model):
    tables = model.tables(device)
    bags = [torch.tensor(a, device=device) for a in (INDICES, OFFSETS)]
    for pick in (lambda out: out, lambda out: out[0], lambda out: out[:, :1]):
        out = torch.randn(2, 12, device=device)
        call = partial(tables, *bags, out[0, :6], activation=partial(actop.swiglu, up=pick(out)))
        expected = call()
        assert torch.equal(call(out=out), expected)


def test_a_byte_swapped_out(model):
    out = np.zeros((2, 12), np.dtype("f4").newbyteorder())
    assert model.tables()(INDICES, OFFSETS, out=out) is out
    assert np.array_equal(out, model.tables()(INDICES, OFFSETS))
    assert model.tables()([], [0, 0, 0]).tolist() == [[0] * 12]


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"indices": np.ones(6)}, TypeError, "indices must be int32 or int64, not float64"),
        ({"indices": np.ones(6, "u8")}, TypeError, "int32 or int64, not uint64"),
        ({"indices": np.ones((2, 3), int)}, ValueError, "indices must have one axis"),
        ({"indices": 3}, TypeError, "indices must be int32"),
        ({"indices": np.ma.array(INDICES)}, TypeError, "masked"),
        ({"offsets": None}, TypeError, "offsets"),
        ({"offsets": torch.tensor(OFFSETS).float()}, TypeError, "offsets must be int32"),
        (
            {"indices": torch.tensor(INDICES)},
            TypeError,
            "offsets must be a tensor like the other inputs",
        ),
        ({"weights": np.ones(5)}, ValueError, r"weights must have shape \(6,\)"),
        ({"weights": 2.0}, ValueError, "one per index"),
        ({"weights": np.ones(6, complex)}, TypeError, "real numbers"),
        ({"weights": np.ones(6), "mode": "mean"}, ValueError, 'weights need mode "sum"'),
        ({"mode": "max"}, ValueError, "mode must be"),
        ({"features": [0, 2]}, ValueError, "features must list tables from 0 to 1"),
        ({"features": [-1, 0]}, ValueError, "features must list"),
        ({"features": []}, ValueError, "features must list"),
        ({"dtype": "int32"}, TypeError, "dtype must be one of"),
        ({"activation": "softmax"}, TypeError, "element-wise"),
        ({"activation": partial(actop.prelu, weight=np.ones(5))}, ValueError, "does not broadcast"),
        ({"out": np.zeros((2, 11))}, ValueError, r"out must have shape \(2, 12\)"),
        ({"out": np.zeros((2, 12), int)}, TypeError, "float dtype"),
        ({"out": _read_only(np.zeros((2, 12)))}, ValueError, "read-only"),
        ({"out": torch.zeros(2, 12)}, TypeError, "out must be a NumPy array"),
        ({"out": 1.0}, TypeError, "out must be a NumPy array"),
    ],
)
def test_bad_arguments(model, changes, error, text):
    tables, arguments = model.tables(), {"indices": np.array(INDICES), "offsets": np.array(OFFSETS)}
    tables(**arguments)
    with pytest.raises(error, match=text):
        tables(**arguments | changes)


def test_what_cannot_be_looked_up(model, rng):
    with pytest.raises(ValueError, match=r"one width, not \[2, 4\]"):
        Model(rng, [(3, 2, 4), (3, 4, 4)]).tables()(INDICES, OFFSETS, mode="none")
    out = np.zeros((2, 12))
    with pytest.raises(ValueError, match="must not share memory with the indices"):
        model.tables()(out.view(np.int64)[0], OFFSETS, out=out)
    tables, indices, offsets = model.tables(), torch.tensor(INDICES), torch.tensor(OFFSETS)
    weights = torch.ones(6, requires_grad=True)
    with torch.no_grad():
        assert torch.equal(tables(indices, offsets, weights), tables(indices, offsets))
    with pytest.raises(ValueError, match="no gradient"):
        tables(indices, offsets, weights)
    with pytest.raises(ValueError, match="cannot be traced"):
        torch.vmap(lambda own: tables(own, offsets))(indices[None])
    indices.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="freed or resized"):
        tables(indices, offsets, check=False)


@pytest.mark.gpu
def test_arrays_must_be_on_the_tables_device(model):
    with pytest.raises(ValueError, match="indices is on the CPU, and the tables on GPU 0"):
        model.tables("cuda:0")(INDICES, OFFSETS)
    with pytest.raises(ValueError, match="indices is on GPU 0, and the tables on the CPU"):
        model.tables()(torch.tensor(INDICES).cuda(), torch.tensor(OFFSETS).cuda())
