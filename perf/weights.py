"""`linear` with few rows and with quantized weights, on more weights than a cache holds."""

import itertools
import math
import time
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import actop
from perf.harness import assert_close

SHAPES = (768, 768), (3072, 768), (768, 3072), (4096, 4096), (4096, 11008)
GROUP = 32
TEXT = """\
The lighthouse stood at the end of a long spit of gravel, and for most of the year the only \
visitors were birds. In spring a boat came from the town with oil, flour and letters. The keeper \
read the letters twice, wrote his answers the same night, and sent them back in the morning. He \
had been a schoolteacher once, and he still kept a record of the weather in a careful hand, as \
if someone would mark it. When the government decided to replace him with a machine, an engineer \
was sent to explain how it worked. A small motor would turn the lamp, and a battery would store \
power from the sun. The keeper listened politely and asked what would happen in December, when \
there was no sun for weeks at a time. The engineer said that the question had been studied. The \
machine failed in its first winter, during a storm that closed the harbour for three days. \
Nobody was hurt, because the fishermen knew the coast and had stayed at home. But the newspapers \
wrote about it, and the next summer the battery was made four times as large. It has worked ever \
since. The house is now a museum, which is open on weekends, and children who visit are allowed \
to climb the stairs and look at the sea.
"""


def _copies(run, weight, copy):
    """Enough copies that none is in the last-level cache when its turn comes again."""
    room = run.size(max(4 * _cache_bytes(), 2**27), 1)
    return [copy(weight) for _ in range(math.ceil(room / weight.nbytes))]


def _cache_bytes():
    return 2**25 if actop.get_num_threads() <= 4 else 2**27


def _in_turn(function, weights):
    """A call of the function on the next weight."""
    turns = itertools.cycle(weights)
    return lambda: function(next(turns))


def _ours(run, x, weight):
    is_coded = isinstance(weight, actop.QuantizedWeight)
    exact = x.astype("f8") @ (weight.dequantize() if is_coded else weight.astype("f4")).T
    assert_close(actop.linear(x, weight), exact)
    copy = (lambda w: w.to("cpu")) if is_coded else (lambda w: w.copy("K"))
    return _in_turn(partial(actop.linear, x), _copies(run, weight, copy))


def _apart(run, calls, ours):
    """Times each library after the other's threads have stopped spinning, and takes the best."""
    best = dict.fromkeys(calls, math.inf)
    for _, (name, call) in itertools.product(range(run.size(3, 1)), calls.items()):
        time.sleep(run.size(0.03, 0))
        best[name] = min(run.race({name: call}, 2, 0.02, ours=ours)[name], best[name])
        time.sleep(run.size(0 if name in ours else 0.15, 0))
    return best


def one_row(run):
    """One float32 row times each kind of weight, against NumPy in float32."""
    quantize = actop.QuantizedWeight.quantize
    kinds = {
        "float32": (1, np.asarray),
        "float32, transposed": (1, np.asfortranarray),
        "float16": (1.8, lambda w: w.astype("f2")),
        "float16, transposed": (1.8, lambda w: w.astype("f2", "F")),
        "bfloat16": (1.8, lambda w: w.astype(ml_dtypes.bfloat16)),
        "8 bits": (3, partial(quantize, bits=8)),
        "4 bits": (4, partial(quantize, bits=4)),
    }
    figures, rng = {name: [] for name in kinds}, np.random.default_rng(0)
    for shape in run.size(SHAPES, [(64, 64)]):
        weight, x = (rng.standard_normal(each, np.float32) for each in (shape, (1, shape[1])))
        calls = {name: _ours(run, x, make(weight)) for name, (_, make) in kinds.items()}
        calls["NumPy"] = _in_turn(lambda w, x=x: x @ w.T, _copies(run, weight, np.copy))
        times = _apart(run, calls, kinds)
        for name, found in figures.items():
            found.append(run.speedup(f"{shape[0]} × {shape[1]}, {name}", times, "NumPy", ours=name))
    for name, (target, _) in kinds.items():
        run.summarise(name, figures[name], mean=target)


def _in_onnx_runtime(run, codes, scale, level):
    """A session with a `MatMulNBits` for each copy of a weight, their count, and its arrays."""
    import onnxruntime
    from onnx import TensorProto, helper

    outputs, inputs = codes.shape
    blocks = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(outputs, -1, GROUP // 2)
    options = {"K": inputs, "N": outputs, "bits": 4, "block_size": GROUP, "accuracy_level": level}
    nodes, constants, values = [], [], {}
    for n, own in enumerate(_copies(run, blocks, np.copy)):
        names = f"codes{n}", f"scale{n}"
        for name, array in zip(names, (own, scale.flatten()), strict=True):
            # The session takes the values beside the model, which saves serializing them.
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            constant = TensorProto(name=name, data_type=kind, dims=array.shape)
            constant.data_location = TensorProto.EXTERNAL
            constant.external_data.add(key="location", value=name)
            constants.append(constant)
            values[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        node = helper.make_node(
            "MatMulNBits", ["x", *names], [f"y{n}"], domain="com.microsoft", **options
        )
        nodes.append(node)
    x, *ys = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", None])
        for name in ("x", *(node.output[0] for node in nodes))
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "weights", [x], ys, constants)
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = actop.get_num_threads()
    settings.add_external_initializers(list(values), list(values.values()))
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return session, len(nodes), values


def quantized_linear(run):
    """4 bits in groups of 32, against ONNX Runtime's `MatMulNBits`, and against float32."""
    levels = {"float arithmetic": 1, "int8 arithmetic": 4} if run.peers else {}
    figures, rng = {name: [] for name in (*levels, "float32")}, np.random.default_rng(0)
    for shape in run.size(SHAPES, [(64, 64)]):
        codes = rng.integers(16, size=shape, dtype=np.uint8)
        scale = rng.uniform(0.5, 1, (shape[0], shape[1] // GROUP)).astype("f2").astype("f4")
        weight = actop.QuantizedWeight.from_codes(codes, scale, -8 * scale)
        for rows in (1, 4, 32, 256):
            # With many rows the product is bound by arithmetic, and one weight shows that sooner.
            own = run if rows <= 4 else replace(run, quick=True)
            if rows in (1, 32):
                sessions = {
                    name: _in_onnx_runtime(own, codes, scale, n) for name, n in levels.items()
                }
            x, title = (
                rng.standard_normal((rows, shape[1]), np.float32),
                f"{shape[0]} × {shape[1]}, {rows} rows",
            )
            calls = {"actop": _ours(own, x, weight)}
            for name, (session, *_) in sessions.items():
                calls[name] = partial(session.run, None, {"x": x})
                assert_close(
                    calls[name]()[0], actop.linear(x, weight), 0.02 if "int8" in name else 1e-4
                )
            if rows == 256:
                calls["float32"] = _ours(own, x, weight.dequantize())
            times = _apart(run, calls, ("actop", "float32"))
            for name in calls.keys() - {"actop"}:
                times[name] /= sessions[name][1] if name in sessions else 1
            for name in (name for name in figures if name in calls):
                figures[name].append(run.speedup(f"{title}, {name}", times, name))
    targets = {"float arithmetic": {"mean": 1.4, "worst": 0.9}, "float32": {"mean": 0.9}}
    for name, found in figures.items():
        run.summarise(name, found, **targets.get(name, {}))


def _distilgpt2(run):
    """The model with `nn.Linear` in place of its transposed layers, and the text's tokens."""
    import transformers
    from transformers.pytorch_utils import Conv1D

    if run.quick:
        sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 256}
        model, tokens = (
            transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
            [*TEXT.encode()][:32],
        )
    else:
        model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
        tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").encode(TEXT)
    for name, old in list(model.named_modules()):
        if isinstance(old, Conv1D):
            new = torch.nn.Linear(*old.weight.shape)
            new.weight.data, new.bias = old.weight.data.T, old.bias
            model.set_submodule(name, new)
    return model.eval(), torch.tensor([tokens])


@torch.no_grad()
def perplexity(run):
    """distilgpt2's on a fixed text, with all linear layers quantized, or all but the head."""
    cases = [
        ("32 bits", None, True),
        ("8 bits", 8, True),
        ("4 bits", 4, True),
        ("4 bits, float head", 4, False),
    ]
    for name, bits, has_head in cases:
        model, tokens = _distilgpt2(run)
        if bits:
            actop.nn.quantize_linears(model if has_head else model.transformer, bits)
        loss = F.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:])
        value = loss.exp().item()
        run.record(name, value, "lower", actop=value, unit="perplexity")


def gpu_quantized(run):
    """A bfloat16 row times a large weight, and more rows, against PyTorch in bfloat16."""
    shapes = run.size(
        [(4096, 4096), (11008, 4096), (4096, 11008), (8192, 8192), (8192, 28672)], [(64, 64)]
    )
    figures = {case: [] for case in ((4, 1), (8, 1), (4, 4), (4, 256))}
    for shape in shapes:
        dense = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        theirs, rng = _copies(run, dense, torch.clone), np.random.default_rng(0)
        for bits in (4, 8):
            scale = rng.uniform(0.5, 1, (shape[0], shape[1] // GROUP)).astype("f2")
            codes = rng.integers(2**bits, size=shape, dtype=np.uint8)
            weight = actop.QuantizedWeight.from_codes(
                codes, scale, scale * -(2 ** (bits - 1)), bits
            )
            ours = _copies(run, weight, lambda w: w.to("cuda"))
            for rows in (rows for own, rows in figures if own == bits):
                x = torch.randn(rows, shape[1], device="cuda", dtype=torch.bfloat16)
                some = ours[0][torch.arange(64, device="cuda")]
                assert_close(actop.linear(x, ours[0])[:, :64], x.float() @ some.T, 0.005)
                calls = {
                    "actop": _in_turn(partial(actop.linear, x), ours),
                    "PyTorch": _in_turn(partial(F.linear, x), theirs),
                }
                for _ in ours:  # each makes its tensor at its first call
                    calls["actop"]()
                title = f"{shape[0]} × {shape[1]}, {bits} bits, {rows} rows"
                figures[bits, rows].append(run.speedup(title, run.race(calls, 5, 0.01), "PyTorch"))
    for (bits, rows), found in figures.items():
        run.summarise(
            f"{bits} bits, {rows} rows", found, mean=2 if (bits, rows) == (4, 1) else None
        )
