"""`python -m perf.arm`: checks the kernels for Arm without an Arm machine.

Each kind of kernel is first run here, and its result checked, in the shapes that it has on Arm:
vectors of 16 bytes, 32 registers, no masks and no flushing. Then it is compiled for Arm's cores,
and its busiest inner loop is read. With llvm-mca, a tile's speed on those cores is estimated.
"""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import click
import numpy as np
from llvmlite import binding, ir
from scipy import special

import actop
from actop.kernels import cpu
from actop.kernels.toolkit import cpu_thread
from actop.launch import jit, llvm
from actop.launch.cpu import processor

LINUX, MACOS = "aarch64-unknown-linux-gnu", "arm64-apple-macosx11"
CORES = {"neoverse-n1": LINUX, "apple-m1": MACOS, "neoverse-v1": LINUX, "neoverse-v2": LINUX}
ARM = processor.described(LINUX, "", "")
_CALLED = r"(?:^bl\s+|:abs_g3:|:got:|^adrp.* )_?(?![Ll]CPI|kernel|rarely)([a-z]\w+)"
_ON_STACK = r"u?[rp]\s+[qds]\d.*\[(sp|x29, #-)"
_ARITHMETIC = r"^(?:f(?:add|sub|mul|div|mla|mls|madd|msub|max|min|cm[ge]\w)\w*)"


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _rows():
    x = _normal(37, 203)
    wide = x.astype(float)
    normed = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    return {
        "element-wise": (lambda: actop.gelu(x[:, 1:]), (wide * special.ndtr(wide))[:, 1:]),
        "summed gradient": (
            lambda: actop.prelu.backward(x, x, x[0], wrt="weight"),
            (wide.clip(None, 0) ** 2).sum(0),
        ),
        "along rows": (lambda: actop.layer_norm(x, eps=1e-5), normed),
        "across rows": (lambda: actop.softmax(x, axis=0), special.softmax(wide, 0)),
    }


def _products():
    x, w = _normal(37, 203), _normal(131, 203)
    coded = [actop.QuantizedWeight.quantize(w, bits=bits) for bits in (4, 8)]
    cases = {
        "tile": (x, w, w),
        "float64 tile": (x.astype(float), w.astype(float), w),
        "dot products": (x[:5], w, w),
        "streamed": (x[:1], np.asfortranarray(w, "f2"), w.astype("f2")),
        "4 bits, one row": (x[:1], coded[0], coded[0].dequantize()),
        "8 bits, few rows": (x[:3], coded[1], coded[1].dequantize()),
        "4 bits, tile": (x, coded[0], coded[0].dequantize()),
    }
    return {
        name: (partial(actop.linear, a, b), a.astype(float) @ values.T)
        for name, (a, b, values) in cases.items()
    }


def _layers():
    (q, k, v), x, filters = _normal(3, 2, 45, 22), _normal(2, 9, 11, 19), _normal(35, 19, 3, 3)
    x, weights = x.transpose(0, 3, 1, 2), special.softmax(q.astype(float) @ k.mT / 22**0.5, 2)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    sums, indices = np.einsum("nchwij,ocij->nohw", windows, filters), np.arange(12) * 3
    small = _normal(1, 2, 5, 13)
    tables = actop.EmbeddingTables.quantize([_normal(40, 64)], bits=8)
    return {
        "attention": (lambda: actop.attention(q, k, v), weights @ v),
        "attention, one query": (lambda: actop.attention(q[:, :1], k, v), weights[:, :1] @ v),
        "attention's gradient": (
            lambda: actop.attention.backward(q, q, k, v, wrt="v"),
            weights.mT @ q,
        ),
        "convolution": (lambda: actop.conv2d(x, filters), sums),
        "convolution's gradient": (
            lambda: actop.conv2d.backward(sums.astype("f4"), x, filters, wrt="weight"),
            np.einsum("nchwij,nohw->ocij", windows, sums),
        ),
        "pooling": (lambda: actop.avg_pool2d(x, 3, 1), windows.mean((4, 5))),
        "pooling's gradient": (
            lambda: actop.avg_pool2d.backward(small, small.repeat(2, 2).repeat(2, 3), 2),
            small.repeat(2, 2).repeat(2, 3) / 4,
        ),
        "embedding bags": (
            lambda: tables(indices, np.array([0, 6, 12])),
            tables.dequantize(0)[indices].reshape(2, 6, -1).sum(1),
        ),
    }


def kinds():
    """Gives a call of each kind of kernel, and its right result."""
    return _rows() | _products() | _layers()


def in_arms_shapes():
    """This processor, described as Arm is, but with no instruction of either's own."""
    converts = processor.processor().converts_float16
    return replace(processor.Processor(**vars(ARM)), converts_float16=converts)


def become(described):
    processor.described = lambda *_: described
    processor.processor.cache_clear()


def _builders():
    """Runs each case in Arm's shapes, and gives the functions that emit its new kernels."""
    found, compile_for_host = {}, jit._compile

    def noting(symbol, build):
        if getattr(build, "func", build).__module__ == cpu_thread.__name__:
            own.append(build)
        return compile_for_host(symbol, build)

    jit._compile, cpu.Cpu.parallel, own = noting, "never", []
    for name, (call, expected) in kinds().items():
        found[name] = own = []
        np.testing.assert_allclose(call(), expected, atol=1e-5 * abs(expected).max(), err_msg=name)
    return found


def assembly(build, core):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = llvm.new_machine(CORES[core], core, "", 3)
    build(source := ir.Module(), "kernel")
    with llvm.optimised(source, machine) as module:
        text = machine.emit_assembly(module)
    return [re.sub(r"\s*(//|;).*", "", line).strip() for line in text.splitlines()]


class Loop(NamedTuple):
    lines: list[str]

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.lines)

    @property
    def vector(self):
        return self.count(_ARITHMETIC + r".*\.(4s|2d)\b")

    @property
    def scalar(self):
        return self.count(_ARITHMETIC + r"\s+[sd]\d")

    @property
    def spills(self):
        return self.count(f"^st{_ON_STACK}")

    @property
    def reloads(self):
        """Without spills these are constants, for which NEON has no operand in memory."""
        return self.count(f"^ld{_ON_STACK}")


def inner_loops(lines):
    labels = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    jumps = ((re.match(r"(?:b|b\.\w+|[ct]bn?z)\s.*?(\S+)$", s), at) for at, s in enumerate(lines))
    loops = [(labels[m[1]], at) for m, at in jumps if m and labels.get(m[1], at) < at]
    for first, last in loops:
        if not any(first < other and end < last for other, end in loops):
            yield Loop([line for line in lines[first : last + 1] if re.match(r"[a-z]\w*\b", line)])


def share_of_peak(loop, core, mca):
    """The cycles that the loop's multiply-adds would take alone, over those of the whole loop."""

    def cycles(lines):
        command = [mca, f"-mtriple={CORES[core]}", f"-mcpu={core}", "-iterations=300"]
        report = subprocess.check_output(command, input="\n".join(lines), text=True)
        return int(re.search(r"Total Cycles:\s+(\d+)", report)[1])

    alone = cycles(line for line in loop.lines if line.startswith("fmla"))
    return alone / cycles(["loop:", *loop.lines[:-1], "b.ne loop"])


@click.command(help=__doc__)
@click.option("--core", "cores", type=click.Choice(list(CORES)), multiple=True, default=list(CORES))
@click.option("--mca", help="The command that is llvm-mca, for the estimates.")
def main(cores, mca):
    become(in_arms_shapes())
    with tempfile.TemporaryDirectory() as os.environ["ACTOP_CACHE_DIR"]:
        builders = _builders()
    become(ARM)
    for core in cores:
        for name, own in builders.items():
            listings = [assembly(build, core) for build in own]
            loop = max(chain(*map(inner_loops, listings)), key=lambda loop: loop.vector)
            lines = list(chain(*listings))
            found = {key: getattr(loop, key) for key in ("vector", "scalar", "spills", "reloads")}
            found["calls"] = sorted({*re.findall(_CALLED, "\n".join(lines), re.M)})
            if mca and name in ("tile", "convolution", "attention"):
                found["share of peak"] = round(share_of_peak(loop, core, mca), 2)
            print(json.dumps({"core": core, "kernel": name} | found))


if __name__ == "__main__":
    main()
