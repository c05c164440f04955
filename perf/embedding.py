"""Quantized embedding bags, against FBGEMM on the CPU, and a copy and PyTorch on a GPU."""

import tracemalloc
from functools import partial

import numpy as np
import torch

import actop
from actop.bench.embedding import CASES, Case, in_turn
from perf.harness import assert_close, one_thread

OTHERS = [Case(4, width=32), Case(8, width=16), Case(8, width=512, rows=25_000)]
OTHERS += [Case(4, 1, 3), Case(8, 64, 200), Case(4, rows=1000), Case(8, rows=1000)]


def _small(case):
    return case._replace(tables=2, rows=100, batch=min(case.batch, 16))


def _title(case):
    return f"INT{case.bits}, B = {case.batch}, bags of {case.bag}, {case.rows} × {case.width}"


def fbgemm_module(packed, bits, **options):
    """FBGEMM's inference operator, with its own check of indices, holding a copy of these rows."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm

    host, kinds = fbgemm.EmbeddingLocation.HOST, fbgemm.SparseType
    specs = [
        ("", len(rows), (rows.shape[1] - 4) * 8 // own, kinds(f"int{own}"), host)
        for rows, own in zip(packed, bits, strict=True)
    ]
    weights = [(torch.from_numpy(rows[:, 4:]), torch.from_numpy(rows[:, :4])) for rows in packed]
    return fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", weight_lists=weights, **options
    )


def _against_fbgemm(run, case):
    title, case = _title(case), run.size(case, _small(case))
    packed, (requests, offsets) = case.packed(), case.requests()
    tables = actop.EmbeddingTables.from_packed(packed, case.bits)
    calls = {"actop": partial(tables, dtype="float16")}
    calls["FBGEMM"] = fbgemm_module(packed, tables.bits) if run.peers else None
    tensors, offsets = list(map(torch.from_numpy, requests)), torch.from_numpy(offsets)
    for name in filter(calls.get, calls):
        calls[name] = in_turn(partial(calls[name], offsets=offsets), tensors)
        case.check(packed, requests[0], calls[name]())
    times = run.race(calls, rounds=9, duration=0.05)
    note = f"{case.counted_bytes / times['actop'] / 1e9:.1f} GB/s"
    figure = run.speedup(title, times, "FBGEMM", least=1, note=note)
    with one_thread():
        run.speedup(f"{title}, one thread", run.race(calls, rounds=5, duration=0.05), "FBGEMM")
    return figure


def embedding(run):
    """FBGEMM's time over actop's, both checking fresh indices."""
    figures = [_against_fbgemm(run, case) for case in run.size(CASES, CASES[::3])]
    run.summarise("FBGEMM's cases", figures, mean=1.5)
    run.summarise("others", [_against_fbgemm(run, case) for case in run.size(OTHERS, OTHERS[:1])])


def uneven_bags(run):
    """The time for bags of one length over that for as many indices in very uneven ones."""
    case = run.size(Case(8, 512 if run.device == "cpu" else 8192), _small(Case(8)))
    tables = actop.EmbeddingTables.from_packed(case.packed(), case.bits).to(run.device)
    (requests, even), rng = case.requests(), np.random.default_rng(0)
    requests, bags = [torch.from_numpy(own).to(run.device) for own in requests], len(even) - 1
    shares = {
        "Pareto lengths": rng.pareto(1.2, bags),
        "a table has half": np.where(np.arange(bags) < case.batch, case.tables - 1, 1),
        "a bag has half": np.where(np.arange(bags) == 7, bags, 1),
    }
    for name, share in shares.items():
        uneven = (np.cumsum([0, *share]) / sum(share) * even[-1]).astype(np.int32)
        calls = {}
        for kind, offsets in {"even": even, "actop": uneven}.items():
            given = torch.from_numpy(offsets).to(run.device)
            calls[kind] = in_turn(partial(tables, offsets=given, check=False), requests)
        longest = np.diff(uneven).argmax()
        table, sample = divmod(longest, case.batch)
        rows = tables.dequantize(table)[requests[0][slice(*uneven[longest:][:2])].cpu()]
        y = calls["actop"]()[sample].view(case.tables, -1)[table]
        assert_close(y.cpu(), rows.sum(0, dtype=float), 1e-3)
        note = f"bags of up to {np.diff(uneven).max()}"
        run.speedup(name, run.race(calls), "even", note=note)


def embedding_memory(run):
    """The most host memory in use beside the packed rows and the result, in MB."""
    case = run.size(Case(4, 8192, tables=4, rows=10**6), _small(Case(4)))
    weights = np.random.default_rng(0).standard_normal((case.rows, case.width), np.float32)
    ((indices, *_), offsets) = case.requests()

    def extra(call):
        call()
        tracemalloc.start()
        kept = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return kept, peak - kept.nbytes

    tables, spare = extra(partial(actop.EmbeddingTables.quantize, [weights] * case.tables))
    run.memory("quantizing 2 GB", spare, most=8)
    run.memory("a lookup", extra(partial(tables, indices, offsets))[1], most=0.1)
    one_bag = np.minimum(offsets, 1) * len(indices)
    run.memory("a lookup of one long bag", extra(partial(tables, indices, one_bag))[1], most=0.5)


def _on_gpu(arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def _in_torch(case, tables, requests, offsets):
    """PyTorch's operator takes one table, so it gets all of them stacked."""
    rows = np.concatenate([tables.packed(place, "torch") for place in range(case.tables)])
    starts = np.arange(case.tables, dtype=np.int32).repeat(case.batch * case.bag) * case.rows
    stacked, *moved = _on_gpu([rows, *(indices + starts for indices in requests)])
    kind = "4bit" if case.bits == 4 else "byte"
    operator = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")
    return in_turn(partial(operator, stacked, offsets=offsets, include_last_offset=True), moved)


def _gpu_case(run, case, least_share):
    """Without a share to reach, it races PyTorch too."""
    title, case = f"INT{case.bits}, B = {case.batch}", run.size(case, _small(case))
    packed, (requests, offsets) = case.packed(), case.requests()
    tables = actop.EmbeddingTables.from_packed(packed, case.bits)
    offsets, *tensors = _on_gpu([offsets, *requests])
    ours = partial(tables.to("cuda:0"), offsets=offsets, dtype="float16")
    source = torch.empty(run.size(2**29, 2**20), dtype=torch.uint8, device="cuda")
    calls = {
        "actop": in_turn(partial(ours, check=False), tensors),
        "checked": in_turn(ours, tensors),
        "copy": partial(torch.empty_like(source).copy_, source),
    }
    case.check(packed, requests[0], calls["actop"]().cpu())
    if not least_share:
        calls["torch"] = _in_torch(case, tables, requests, offsets)
        y = calls["torch"]().view(case.tables, case.batch, -1).transpose(0, 1).flatten(1)
        case.check(packed, requests[0], y.cpu())
    times = run.race(calls, ours=("actop", "checked"))
    run.microseconds(f"{title}, us", times["actop"])
    run.microseconds(f"{title}, us with check", times["checked"])
    rate, limit = case.counted_bytes / times["actop"], 2 * source.nbytes / times["copy"]
    run.record(f"{title}, GB/s", rate / 1e9, "higher", derived=True)
    note = f"of {limit / 1e9:.0f} GB/s"
    run.record(f"{title}, copy", rate / limit, "higher", least_share, derived=True, note=note)
    if not least_share:
        run.speedup(f"{title}, PyTorch", times, "torch", least=10, derived=True)


def gpu_embedding(run):
    """Unchecked: GB/s by FBGEMM's count over a device copy's, and PyTorch's time over actop's."""
    for bits, share in ((4, 0.5), (8, 0.75)):
        for case, least in ((Case(bits, 8192), share), (Case(bits), None)):
            _gpu_case(run, case, least)
