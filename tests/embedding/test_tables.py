"""Quantizing, the packed layouts, and storage."""

import copy
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

from actop import EmbeddingTables
from tests.embedding.reference import Model, assert_close, random_rows, values_of

quantized = torch.ops.quantized
PACK = {4: quantized.embedding_bag_4bit_prepack, 8: quantized.embedding_bag_byte_prepack}
UNPACK = {4: quantized.embedding_bag_4bit_unpack, 8: quantized.embedding_bag_byte_unpack}
BAGS = {
    4: quantized.embedding_bag_4bit_rowwise_offsets,
    8: quantized.embedding_bag_byte_rowwise_offsets,
}
both_widths = pytest.mark.parametrize("bits", [4, 8])


def assert_within_levels(values, x, bits, levels):
    assert (abs(values - x) <= levels * np.ptp(x, axis=1, keepdims=True) / (2**bits - 1)).all()


@both_widths
def test_quantizing_follows_the_rule(bits, rng):
    x = rng.standard_normal((5000, 66), np.float32)
    tables, top = EmbeddingTables.quantize([x], bits=bits), 2**bits - 1
    bias = x.min(1, keepdims=True).astype("f2")
    scale = ((x.max(1, keepdims=True) - bias) / top).astype("f2")
    expected = np.rint((x - bias) / scale).clip(0, top) * scale + bias
    assert np.array_equal(tables.dequantize(0), expected)
    assert np.array_equal(values_of(tables.packed(0), bits)[0].astype("f4"), expected)
    assert (len(tables), tables.shapes, tables.bits) == (1, ((5000, 66),), (bits,))
    assert tables.nbytes == 5000 * (4 + 66 * bits // 8)


@both_widths
@pytest.mark.parametrize(
    ("centre", "spread"), [(0, 3e-4), (0, 3e-5), (1, 0.01), (100, 0.2), (0, 6e4)]
)
def test_narrow_and_wide_rows_stay_within_a_level(bits, centre, spread, rng):
    x = rng.uniform(centre - spread, centre + spread, (2000, 16)).astype("f4")
    assert_within_levels(EmbeddingTables.quantize([x], bits).dequantize(0), x, bits, 1)


@both_widths
def test_rows_that_have_shrunk_to_nearly_nothing(bits, backend, rng):
    sizes = np.logspace(-45, -3, 400)[:, None]
    x = (sizes * (rng.standard_normal((400, 16)) + rng.integers(-5, 6, (400, 1)))).astype("f4")
    allowed = np.maximum(np.ptp(x, axis=1, keepdims=True) / (2**bits - 1), 2.0**-24)
    tables = EmbeddingTables.quantize([x], bits).to(backend.device)
    assert (abs(tables.dequantize(0) - x) <= allowed).all()
    assert (abs(backend.look_up(tables, np.arange(400), np.arange(401)) - x) <= allowed).all()
    theirs = EmbeddingTables.from_packed([PACK[bits](torch.from_numpy(x))], bits, "torch")
    assert (abs(values_of(theirs.packed(0), bits)[0] - theirs.dequantize(0)) <= allowed).all()


def test_constant_rows():
    x = np.repeat([[0], [0.3], [-0.01], [5001], [1e-9]], 2, axis=1)
    tables = EmbeddingTables.quantize([x, x], bits=[4, 8])
    for table in range(2):
        np.testing.assert_allclose(tables.dequantize(table), x, rtol=2**-11, atol=2**-25)
    assert tables.packed(0)[0, :4].view("f2").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        *(([0, bad], "holds NaN or infinity") for bad in (np.nan, np.inf, -np.inf)),
        *((row, "spans") for row in ([-1e5, 0], [0, 1e300], [2e6, 2e6], [5001, 5001.01])),
    ],
)
def test_rows_that_are_refused(row, text):
    x = np.ones((200_000, 2))
    x[150_000] = row
    with pytest.raises(ValueError, match=f"row 150000 of table 1 {text}"):
        EmbeddingTables.quantize([x[:3], x])


def test_any_matrix_quantizes_as_a_clean_copy(rng):
    x = rng.standard_normal((30, 8)).astype(ml_dtypes.bfloat16).astype("f4")
    held = [x, np.asfortranarray(x), x.astype(">f4"), x.astype(ml_dtypes.bfloat16), x.tolist()]
    held += [torch.nn.Parameter(torch.tensor(x)), torch.tensor(x).bfloat16().T.contiguous().T]
    tables = EmbeddingTables.quantize(iter(held), bits=8)
    for table in range(len(held)):
        assert np.array_equal(tables.packed(table), tables.packed(0))


def test_tables_are_made_where_their_arrays_are(place, rng):
    if place.name == "emulated":
        pytest.skip("it has no arrays of its own")
    x = rng.standard_normal((9000, 36), np.float32)
    packed = EmbeddingTables.quantize([x]).packed(0)
    for tables in (
        EmbeddingTables.quantize([place.send(x)]),
        EmbeddingTables.from_packed([place.send(packed)], bits=4),
    ):
        assert tables.device == place.device
        assert np.array_equal(tables.packed(0), packed)


def test_quantizing_takes_bounded_memory(rng):
    x = rng.standard_normal((100_000, 128), np.float32)
    tracemalloc.start()
    tables = EmbeddingTables.quantize([x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - tables.nbytes < x.nbytes / 10


@both_widths
def test_torchs_tables_come_here(bits, backend):
    x = torch.randn(40, 24)
    x[3] = 0.25  # which gets a scale of 0 with 8 bits
    packed = PACK[bits](x)
    tables = EmbeddingTables.from_packed([packed], bits=bits, layout="torch").to(backend.device)
    assert np.array_equal(tables.packed(0, layout="torch"), packed)
    np.testing.assert_allclose(tables.dequantize(0), UNPACK[bits](packed), atol=1e-6)
    indices, offsets, weights = (
        torch.randint(40, (50,)),
        torch.tensor([0, 7, 7, 50]),
        torch.randn(50),
    )
    expected = BAGS[bits](
        packed, indices, offsets, per_sample_weights=weights, include_last_offset=True
    )
    y = backend.look_up(tables, indices.numpy(), offsets.numpy(), weights.numpy())
    np.testing.assert_allclose(y, expected, atol=2e-5)


@both_widths
def test_tables_go_to_torch(bits, rng):
    tables = EmbeddingTables.quantize([rng.standard_normal((40, 24))], bits=bits)
    unpacked = UNPACK[bits](torch.from_numpy(tables.packed(0, layout="torch")))
    assert np.array_equal(unpacked, tables.dequantize(0))


def test_float32_scales_are_rounded_only_for_fbgemm():
    x = torch.randn(50, 16) * torch.logspace(-4, 0, 50)[:, None]
    tables = EmbeddingTables.from_packed([PACK[8](x)], bits=8, layout="torch")
    packed = tables.packed(0)
    assert np.array_equal(packed[-10:, 4:], PACK[8](x)[-10:, :-8])
    assert_within_levels(values_of(packed, 8)[0], tables.dequantize(0), 8, 1)
    huge = EmbeddingTables.from_packed([PACK[8](x * 1e6)], bits=8, layout="torch")
    with pytest.raises(ValueError, match="cannot hold"):
        huge.packed(0)


@pytest.mark.parametrize("mode", ["sum", "mean", "none", "weighted"])
def test_against_fbgemm(mode, rng):
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    from perf.embedding import fbgemm_module

    widths = [16] * 3 if mode == "none" else [128, 8, 40]
    bits = [8] * 3 if mode == "none" else [4, 8, 4]
    tables = EmbeddingTables.quantize([rng.standard_normal((30, w)) for w in widths], bits)
    features, own = [0, 1, 1, 2], "sum" if mode == "weighted" else mode
    theirs = fbgemm_module(
        [tables.packed(table) for table in range(3)],
        bits,
        feature_table_map=features,
        pooling_mode=fbgemm.PoolingMode[own.upper()],
        output_dtype=fbgemm.SparseType.FP32,
    )
    offsets = torch.cat([torch.zeros(1), torch.randint(6, (4 * 9,)).cumsum(0)]).int()
    indices = torch.randint(-(mode != "none"), 30, (offsets[-1],), dtype=torch.int32)
    weights = torch.randn(len(indices)) if mode == "weighted" else None
    # And back, from the rows as FBGEMM holds them.
    held = [rows for rows, _ in theirs.split_embedding_weights(split_scale_shifts=False)]
    for ours in (tables, EmbeddingTables.from_packed(held, bits)):
        y = ours(indices, offsets, weights, mode=own, features=features)
        torch.testing.assert_close(y, theirs(indices, offsets, weights), rtol=0, atol=2e-5)


@both_widths
def test_fbgemms_quantizer_packs_the_same_rows(bits):
    pytest.importorskip("fbgemm_gpu")
    x = torch.randn(100, 32)
    theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(x, bits).roll(4, dims=1)
    ours = EmbeddingTables.quantize([x], bits).packed(0)
    assert np.array_equal(ours[:, :4], theirs[:, :4])
    assert (ours != theirs.numpy()).mean() < 1e-3  # it multiplies by the scale's inverse


@both_widths
def test_rows_in_the_other_layout_are_refused(bits, place, rng):
    tables = EmbeddingTables.quantize([rng.standard_normal((1000, 32))], bits)
    for own, given in [("torch", "fbgemm"), ("fbgemm", "torch")]:
        with pytest.raises(ValueError, match=f'of table 0 has the scale .* pass layout="{own}"'):
            EmbeddingTables.from_packed([place.send(tables.packed(0, own))], bits, given)


def test_the_advice_for_fbgemms_quantizers_works():
    pytest.importorskip("fbgemm_gpu")
    x, ops = torch.randn(100, 32), torch.ops.fbgemm
    for bits, rows, has_layout in [
        (8, ops.FloatToFused8BitRowwiseQuantized(x), True),
        (4, ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4), True),
        (8, ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 8), False),
    ]:
        with pytest.raises(ValueError, match=r'FloatToFused.*pass layout="torch"'):
            EmbeddingTables.from_packed([rows], bits)
        if has_layout:
            tables = EmbeddingTables.from_packed([rows], bits, "torch")
        else:
            with pytest.raises(ValueError, match=r"np.roll\(rows, 4, axis=1\)"):
                EmbeddingTables.from_packed([rows], bits, "torch")
            tables = EmbeddingTables.from_packed([np.roll(rows, 4, axis=1)], bits)
        assert_within_levels(tables.dequantize(0), x.numpy(), bits, 1)


@both_widths
def test_the_negative_scales_of_constant_rows_are_taken(bits):
    x = torch.logspace(-6, 4.5, 256)[:, None].expand(-1, 4).contiguous()
    ours = EmbeddingTables.quantize([x], bits).packed(0)
    assert (ours[:, :2].copy().view("f2") < 0).any()
    for rows, layout in [(ours, "fbgemm"), (PACK[bits](x), "torch")]:
        values = EmbeddingTables.from_packed([rows], bits, layout).dequantize(0)
        np.testing.assert_allclose(values, x, rtol=2**-11, atol=2**-25)


def test_stored_tables_open_whatever_their_scales(rng):
    rows = random_rows(rng, 5, 8, 8)
    tables = EmbeddingTables.from_packed([rows], 8)
    rows[:, 1] |= 0x80
    assert np.array_equal(pickle.loads(pickle.dumps(tables)).packed(0), rows)


@pytest.mark.parametrize(
    "use",
    [
        lambda tables: tables([0, 5, 7], [0, 2, 3]),
        lambda tables: tables(torch.tensor([0, 5, 7]), torch.tensor([0, 2, 3])),
        lambda tables: tables.dequantize(1),
        lambda tables: tables.to("cpu").packed(1),
        lambda tables: pickle.loads(pickle.dumps(tables)).packed(1),
    ],
)
@pytest.mark.parametrize(
    "view", [lambda p: p, lambda p: p[3::2, :20], lambda p: p.numpy()[::-1]], ids=range(3)
)
def test_rows_follow_a_tensor_whose_memory_moves(view, use, rng):
    other, packed = random_rows(rng, 9, 4, 8), torch.tensor(random_rows(rng, 40, 24, 8))
    tables = EmbeddingTables.from_packed([other, view(packed)], 8)
    use(tables)
    packed.share_memory_()
    packed[:, 4:] += 1  # which the freed bytes cannot show, even if they are still there
    expected = use(EmbeddingTables.from_packed([other, np.asarray(view(packed)).copy()], 8))
    assert np.array_equal(use(tables), expected)


def test_rows_outlive_what_else_is_done_to_their_tensor(rng):
    rows = random_rows(rng, 2**12, 60, 8)
    tables = EmbeddingTables.from_packed([packed := torch.tensor(rows)], 8)
    with pytest.raises(RuntimeError, match="not resizable"):
        packed.untyped_storage().resize_(0)
    packed.share_memory_()
    look_up = torch.compile(lambda indices: tables(indices, torch.arange(2)), backend="eager")
    assert np.array_equal(look_up(torch.tensor([7])), values_of(rows, 8)[0][7:8].astype("f4"))
    with pytest.raises(RuntimeError, match="not resizable"):
        packed.untyped_storage().resize_(0)
    packed.set_(torch.zeros(1, dtype=torch.uint8))
    del packed
    assert np.array_equal(tables.packed(0), rows)


def test_packed_rows_are_not_copied(rng):
    room = random_rows(rng, 12, 20, 8)
    views = [room, torch.from_numpy(room), room[::-2, :10], np.asfortranarray(room)]
    tables = EmbeddingTables.from_packed(views, bits=8)
    copied = tables.to("cpu")
    before = copied([1] * 4, range(5))
    assert np.array_equal(tables([1] * 4, range(5)), before)
    room[:, :4] = 0
    assert np.array_equal(tables([1] * 4, range(5))[0], [0] * 46 + list(before[0, 46:]))
    assert np.array_equal(copied([1] * 4, range(5)), before)


@pytest.mark.posix
def test_a_mapped_table_far_larger_than_memory(tmp_path, rng):
    rows, model = 2**32 + 100, Model(rng, [(3, 128, 4)])  # 292 GB, nearly all a hole in the file
    chosen = np.array([5, 2**32 // 68 + 1, rows - 1])
    with (tmp_path / "table").open("wb") as file:
        for row, content in zip(chosen, model.packed[0], strict=True):
            file.seek(row * 68)
            file.write(content)
    mapped = np.memmap(tmp_path / "table", np.uint8, "r", shape=(rows, 68))
    (tmp_path / "table").unlink()
    tables, offsets = EmbeddingTables.from_packed([mapped], bits=4), np.array([0, 1, 3])
    assert_close(tables(chosen, offsets), model.expected(np.arange(3), offsets))
    small = tables(chosen[:2].astype("i4"), [0, 2])
    assert_close(small, model.expected(np.arange(2), np.array([0, 2])))
    with pytest.raises(IndexError):  # which, read as unsigned, would be a row
        tables(np.array([-2], "i4"), [0, 1])


@pytest.mark.gpu
def test_a_gpu_table_past_four_gigabytes(rng):
    model = Model(rng, [(2, 4096, 8)])
    rows = np.lib.stride_tricks.as_strided(np.zeros(2**20 + 2**13, "u1"), (2**20 + 9, 4100), (1, 1))
    rows[-1] = model.packed[0][1]
    tables = EmbeddingTables.from_packed([rows], bits=8).to("cuda:0")
    y = tables(torch.tensor([len(rows) - 1], dtype=torch.int32).cuda(), torch.tensor([0, 1]).cuda())
    assert_close(y.cpu().numpy(), model.expected(np.array([1]), np.array([0, 1])))


def test_copies_and_pickles_are_whole(backend, rng):
    packed = [PACK[8](torch.randn(9, 5)), PACK[4](torch.randn(70_000, 40))]
    tables = EmbeddingTables.from_packed(packed, [8, 4], "torch").to(backend.device)
    y = backend.look_up(tables, np.array([8, 69_999]), np.arange(3))
    for again in (
        pickle.loads(pickle.dumps(tables)),
        copy.deepcopy(tables),
        tables.to("cpu").to(backend.device),
    ):
        assert again.device == tables.device
        assert np.array_equal(backend.look_up(again, np.array([8, 69_999]), np.arange(3)), y)
        assert all(np.array_equal(again.packed(t, "torch"), packed[t]) for t in range(2))


def test_a_later_format_is_refused(monkeypatch):
    tables = EmbeddingTables.quantize([np.eye(2)])
    with monkeypatch.context() as later:
        later.setattr("actop.layers.embedding.tables.FORMAT_VERSION", 2)
        stored = pickle.dumps(tables)
    with pytest.raises(ValueError, match="format 2, and need a later actop"):
        pickle.loads(stored)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda x: EmbeddingTables.quantize(x), TypeError, "list of matrices"),
        (lambda x: EmbeddingTables.quantize([]), ValueError, "at least one"),
        (lambda x: EmbeddingTables.quantize([x[0]]), ValueError, "two axes"),
        (lambda x: EmbeddingTables.quantize([x], bits=2), ValueError, "bits must be 4 or 8"),
        (lambda x: EmbeddingTables.quantize([x], bits=[4, 8]), ValueError, "each of 1 tables"),
        (lambda x: EmbeddingTables.quantize([x, x[:, :3]]), ValueError, "table 1 has 3 columns"),
        (lambda x: EmbeddingTables.quantize([x[:, :0]]), ValueError, "1 to 65536 columns"),
        (lambda x: EmbeddingTables.quantize([np.ones((1, 2**17))]), ValueError, "1 to 65536"),
        (lambda x: EmbeddingTables.quantize([x * 1j]), TypeError, "real numbers"),
        (lambda x: EmbeddingTables.from_packed([x.view("u1")]), TypeError, "bits"),
        (lambda x: EmbeddingTables.from_packed([x], 8), TypeError, "uint8, not float64"),
        (
            lambda x: EmbeddingTables.from_packed([x.astype("u1")], 8),
            ValueError,
            "4 bytes in a row",
        ),
        (
            lambda x: EmbeddingTables.from_packed([x.view("u1")], 8, "onnx"),
            ValueError,
            "layout must",
        ),
        (lambda x: EmbeddingTables.quantize([x]).to("mps"), ValueError, "device must be"),
        (lambda x: EmbeddingTables.quantize([x]).packed(1), IndexError, "no table 1"),
        (lambda x: EmbeddingTables([x]), TypeError, "quantize"),
    ],
)
def test_bad_tables(make, error, text):
    with pytest.raises(error, match=text):
        make(np.eye(4))
