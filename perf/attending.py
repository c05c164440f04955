"""`actop.attention`, for prompts, for decoding, and with changed scores."""

import itertools
import math
from functools import partial

import torch
import torch.nn.functional as F

import actop
from perf.harness import assert_close, dtype_name, peak_bytes, peak_gpu_bytes, training_step

HEAD_SIZES = 32, 64, 128
# (batch, heads) by length: long sequences come in smaller batches.
BATCHES = {128: (8, 12), 512: (2, 12), 2048: (1, 6), 4096: (1, 4), 8192: (1, 2)}
CAP, WINDOW = 50.0, 256


def _operands(shape, of_keys=None, **options):
    return [torch.randn(each, **options) for each in (shape, *[of_keys or shape] * 2)]


def _title(length, head, causal):
    return f"{length} × {head}{', causal' * causal}"


def _both_ways(functions, operands):
    """Each function's forward alone, and its forward and backward through autograd."""
    moving, dy = [x.clone().requires_grad_() for x in operands], torch.randn_like(operands[0])
    return {
        "forward": {name: partial(each, *operands) for name, each in functions.items()},
        "training": {name: training_step(each, dy, *moving) for name, each in functions.items()},
    }


def _checked_race(run, calls, tolerance=1e-4, rounds=5):
    """Times calls that must agree, and adds the quickest of the peers as "PyTorch"."""
    results = calls["actop"]()
    for name in calls.keys() - {"actop", "matmul"} if run.peers else ():
        assert_close(results, calls[name](), tolerance)
    times = run.race(calls, rounds, ours=("actop", "matmul"))
    return times | {"PyTorch": min(t for n, t in times.items() if n not in ("actop", "matmul"))}


def attention_layer(run):
    """float32 against `F.scaled_dot_product_attention`, and in FLOPS against a large product."""
    figures, square = {"forward": [], "training": [], "share": []}, torch.randn(1536, 1536)
    square = square[: run.size(None, 64), : run.size(None, 64)]
    cells = list(itertools.product(BATCHES, HEAD_SIZES, (False, True)))
    for length, head, causal in run.size(cells, [(4096, 32, False), (4096, 32, True)]):
        shape, title = (*BATCHES[length], run.size(length, 64), head), _title(length, head, causal)
        functions = {
            "actop": partial(actop.attention, causal=causal),
            "fused": partial(F.scaled_dot_product_attention, is_causal=causal),
        }
        for way, calls in _both_ways(functions, _operands(shape)).items():
            if has_share := (way, length) == ("forward", 4096):
                calls["matmul"] = partial(actop.matmul, square, square)
            times = _checked_race(run, calls)
            figures[way].append(run.speedup(f"{title}, {way}", times, "PyTorch"))
            if has_share:
                useful = math.prod(shape) * (shape[2] + 1 if causal else 2 * shape[2])
                share = useful / len(square) ** 3
                figures["share"].append(
                    run.speedup(f"{title}, share", times, "matmul", scale=share)
                )
    for way in ("forward", "training"):
        run.summarise(way, figures[way], mean=1.6, worst=1)
    run.summarise("share", figures["share"], mean=0.75)


def attention_decoding(run):
    """One query on a slice of a cache that grows at each call, with and without shared heads."""
    figures = []
    cells = list(itertools.product((256, 1024, 8192), HEAD_SIZES, ((12, 12), (32, 8))))
    for length, head, (heads, of_keys) in run.size(cells, cells[:1]):
        q, k, v = _operands((1, heads, 1, head), (1, of_keys, length + 64, head))
        caches = [(k[:, :, :n], v[:, :, :n]) for n in range(length, length + 16)]
        fused = partial(F.scaled_dot_product_attention, enable_gqa=heads != of_keys)

        def steps(function, q=q, caches=caches):
            return [function(q, *cache) for cache in caches]

        calls = {"actop": partial(steps, actop.attention), "fused": partial(steps, fused)}
        times = {name: each / len(caches) for name, each in _checked_race(run, calls).items()}
        figures.append(run.speedup(f"{length} × {head}, {heads} on {of_keys}", times, "PyTorch"))
    run.summarise("all", figures, mean=1.3, worst=1)


@actop.activation
def soft_cap(s):
    return CAP * torch.tanh(s / CAP)


@actop.activation
def alibi(s, i, j, slope):
    return s - slope * abs(i - j)


def _capped_eagerly(q, k, v, bias=None):
    scores = CAP * torch.tanh(q * (q.shape[-1] ** -0.5 / CAP) @ k.mT)
    return (scores if bias is None else scores + bias).softmax(-1) @ v


def _ways_to_score(name, heads, length, causal, capped, **options):
    """actop's call and PyTorch's, whose dense masks are made once, outside the timing."""
    positions = torch.arange(length, device=options.get("device"))
    lag, own = positions[:, None] - positions, partial(actop.attention, causal=causal)
    is_hidden = (lag < 0) & causal | (lag.abs() >= WINDOW) & (name == "window")
    bias = torch.zeros(1, 1, length, length, **options).masked_fill(is_hidden, -math.inf)
    if name == "soft cap":
        peers = {way: partial(each, bias=bias if causal else None) for way, each in capped.items()}
        return {"actop": partial(own, score=soft_cap), **peers}
    if name == "ALiBi":
        slope = 2 ** -torch.linspace(1, 8, heads)[:, None, None]
        own = partial(own, score=partial(alibi, i=positions[:, None], j=positions, slope=slope))
        bias = bias - slope * lag.abs()
    fused = partial(F.scaled_dot_product_attention, attn_mask=bias)
    return {"actop": partial(own, window=WINDOW) if name == "window" else own, "fused": fused}


def attention_scores(run):
    """With backward, against PyTorch's quickest: fused with a mask, eager or compiled."""
    capped, figures = {"eager": _capped_eagerly}, {"soft cap": [], "ALiBi": [], "window": []}
    if not run.quick:
        capped["compiled"] = torch.compile(_capped_eagerly, dynamic=True)
    cells = [(128, 64), (512, 32), (512, 128), (2048, 64), (8192, 32), (8192, 128)]
    cells = list(itertools.product(cells, (False, True)))
    for name, ((length, head), causal) in itertools.product(figures, run.size(cells, cells[:2])):
        shape = *BATCHES[length], run.size(length, 32), head
        functions = _ways_to_score(name, *shape[1:3], causal, capped)
        times = _checked_race(run, _both_ways(functions, _operands(shape))["training"], 1e-3, 3)
        figures[name].append(
            run.speedup(f"{name}, {_title(length, head, causal)}", times, "PyTorch")
        )
    for name, own in figures.items():
        run.summarise(name, own)
    run.summarise("all", list(itertools.chain(*figures.values())), mean=3, worst=1.5)


def attention_memory(run):
    """The peak of a training step on one head of 32,768 positions, its results included."""
    attend = partial(actop.attention, causal=True, score=soft_cap)
    for head in HEAD_SIZES[1:]:
        x = torch.randn(run.size(32768, 256), head)
        operands = [each.requires_grad_() for each in _operands(x.shape)]
        training_step(attend, x[:256], *(each[:256] for each in operands))()  # which compiles
        run.memory(f"head size {head}", peak_bytes(training_step(attend, x, *operands)), most=100)


def gpu_attention(run):
    """16 heads and 16,384 tokens: plain against torch's fused kernel, a soft cap against eager."""
    figures = {key: [] for key in itertools.product(("plain", "soft cap"), ("forward", "training"))}
    sizes = [(128, 64), (512, 32), (512, 128), (2048, 64), (8192, 32), (8192, 128)]
    cells = list(itertools.product((torch.bfloat16, torch.float32), sizes, (False, True)))
    for dtype, (length, head), causal in run.size(cells, [c for c in cells if c[1] == sizes[0]]):
        options = {"device": "cuda", "dtype": dtype}
        operands = _operands((run.size(16384 // length, 1), 16, length, head), **options)
        title = f"{dtype_name(dtype)}, {_title(length, head, causal)}"
        plain = {
            "actop": partial(actop.attention, causal=causal),
            "fused": partial(F.scaled_dot_product_attention, is_causal=causal),
        }
        capped = _ways_to_score(
            "soft cap", 16, length, causal, {"eager": _capped_eagerly}, **options
        )
        for name, functions in {"plain": plain, "soft cap": capped}.items():
            for way, calls in _both_ways(functions, operands).items():
                times = _checked_race(run, calls, 1e-3 if dtype is torch.float32 else 0.05, 3)
                figures[name, way].append(run.speedup(f"{name}, {title}, {way}", times, "PyTorch"))
    own, theirs = (peak_gpu_bytes(calls[name]) for name in ("actop", "eager"))
    run.memory("soft cap, longest, memory", own, theirs, against="PyTorch")
    for (name, way), found in figures.items():
        run.summarise(f"{name}, {way}", found, mean=0.95 if name == "plain" else 1.3)
