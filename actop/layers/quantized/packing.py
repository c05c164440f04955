"""Makes a weight's packed rows on the host, a few at a time, and reads them back."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from actop.kernels.toolkit.coding import LEAST_GROUP, Grouped
from actop.launch.job import ceil_div
from actop.layers.given import Given
from actop.layers.quantizing import Floats, Levels, chunks, float_parts, packed, unpacked

Bytes: TypeAlias = NDArray[np.uint8]
_GGUF_BLOCK = 32  # weights
_GGUF = {"Q4_0": (4, 1), "Q4_1": (4, 2), "Q8_0": (8, 1)}  # the bits, and a block's float16s


class Part(NamedTuple):
    """Some rows of a weight, with a byte for each code."""

    rows: slice
    codes: Bytes
    scale: Floats
    bias: Floats


Parts: TypeAlias = Callable[[str], Iterator[Part | None]]
"""Yields a weight's parts for scales of a dtype, or None once that dtype would lose something."""


def form_of(bits: Any, inputs: int, group_size: Any, affine: str = "float16") -> Grouped:
    if not isinstance(bits, numbers.Integral) or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    is_whole = isinstance(group_size, numbers.Integral) and int(group_size) > 0
    if group_size is not None and not (is_whole and group_size % LEAST_GROUP == 0):
        raise ValueError(
            f"group_size must be a multiple of {LEAST_GROUP}, or None for whole rows, "
            f"not {group_size!r}"
        )
    if inputs < 1:
        raise ValueError("a quantized weight must have at least one input")
    return Grouped(int(bits), affine, inputs, group_size and int(group_size))


def pack(form: Grouped, outputs: int, parts: Parts) -> tuple[Grouped, Bytes]:
    """Packs rows with float16 scales and biases if those will do, and otherwise with float32."""
    rows = np.zeros((outputs, form.row_bytes), np.uint8)
    for part in parts(form.affine):
        if part is None:
            del rows
            return pack(form._replace(affine="float32"), outputs, parts)
        codes = np.pad(part.codes, ((0, 0), (0, form.padded - form.inputs)))
        pairs = np.stack([part.scale, part.bias], axis=-1).astype(form.affine)
        affine = pairs.reshape(len(codes), -1).view(np.uint8)
        rows[part.rows, : form.code_bytes] = packed(codes, form.bits)
        rows[part.rows, form.code_bytes :][:, : affine.shape[1]] = affine
    return form, rows


def values(rows: Any, form: Grouped) -> Any:
    """Decodes packed rows, which may be CuPy's, to float32."""
    codes = unpacked(rows[..., : form.code_bytes], form.bits)[..., : form.inputs]
    pairs = rows[..., form.code_bytes :].copy().view(form.affine).astype(np.float32)
    scale, bias = (pairs[..., k::2].repeat(form.group or form.inputs, -1) for k in range(2))
    return codes * scale[..., : form.inputs] + bias[..., : form.inputs]


def quantized(weight: Given, form: Grouped, affine: str) -> Iterator[Part | None]:
    group, groups = form.group or form.inputs, form.groups(form.inputs)
    least_step = 0.0 if affine == "float16" else float(np.finfo(np.float32).smallest_normal)
    for rows, x in float_parts(weight):
        for row in np.flatnonzero(~np.isfinite(x).all(axis=1))[:1]:
            raise ValueError(f"row {rows.start + row} of the weight holds NaN or infinity")
        # Repeating its last value fills a short group, and leaves its range as it is.
        x = np.pad(x, ((0, 0), (0, groups * group - form.inputs)), "edge").reshape(-1, group)
        levels = Levels.of(x, form.bits, affine, least_step)
        for own in levels.missed[:1] if affine == "float32" else ():
            raise ValueError(
                f"a group in row {rows.start + own // groups} of the weight spans "
                f"{x[own].min():.17g} to {x[own].max():.17g}, which float32 cannot hold to within "
                f"one of {2**form.bits} levels"
            )
        codes = levels.codes(x, form.bits).reshape(-1, groups * group)[:, : form.inputs]
        scale, bias = (each.reshape(-1, groups) for each in levels[:2])
        is_rounded = (x == x[:, :1]).all(axis=1) & (levels.bias != x[:, 0])  # a step of 0
        is_lost = affine == "float16" and (levels.missed.size or is_rounded.any())
        yield None if is_lost else Part(rows, codes, scale, bias)


def group_size_of(codes: Given, scale: Given, bias: Given, given: Any) -> Any:
    """Checks the shapes, and finds the size of a group if it is not given."""
    (outputs, inputs), groups = codes.shape, scale.shape[1]
    if scale.shape != bias.shape or scale.shape[0] != outputs or not groups:
        raise ValueError(
            f"for codes {codes.shape}, scale and bias must both be ({outputs}, groups), "
            f"not {scale.shape} and {bias.shape}"
        )
    if groups == 1 and (given is None or given >= inputs):
        return given
    sizes = range(LEAST_GROUP, inputs, LEAST_GROUP) if given is None else [given]
    fits = [size for size in sizes if ceil_div(inputs, size) == groups]
    # Equal groups are likeliest, and then a power of two with a short last group.
    likely = [n for n in fits if n * groups == inputs] or [n for n in fits if not n & (n - 1)]
    if len(likely or fits) == 1:
        return (likely or fits)[0]
    if fits:
        raise ValueError(
            f"{groups} groups of {inputs} inputs could have the sizes {fits}: pass group_size"
        )
    size = f"a multiple of {LEAST_GROUP}" if given is None else given
    raise ValueError(
        f"scale and bias have shape {scale.shape}, but {inputs} inputs do not make {groups} "
        f"groups of {size}"
    )


def of_codes(
    codes: Given, scale: Given, bias: Given, bits: int, affine: str
) -> Iterator[Part | None]:
    for rows in chunks(*codes.shape):
        own = codes.read(rows)
        if own.min() < 0 or int(own.max()) >> bits:
            worst = own.min() if own.min() < 0 else own.max()
            raise ValueError(
                f"codes must be from 0 to {2**bits - 1} to fit {bits} bits, not {worst}"
            )
        yield _exactly(
            Part(rows, own.astype(np.uint8), scale.read(rows), bias.read(rows)), bits, affine
        )


def gguf_form(data: Given, kind: Any) -> Grouped:
    name = getattr(kind, "name", kind)  # of the gguf package's own enum
    if not isinstance(name, str) or name not in _GGUF:
        raise ValueError(f"the GGUF type must be one of {', '.join(_GGUF)}, not {name!r}")
    if data.dtype != "uint8":
        raise TypeError(f"GGUF data must be uint8, not {data.dtype}")
    bits, halves = _GGUF[name]
    blocks, rest = divmod(data.shape[1], size := 2 * halves + _GGUF_BLOCK * bits // 8)
    if rest or not blocks:
        raise ValueError(
            f"a row of {name} is blocks of {size} bytes, which {data.shape[1]} bytes are not"
        )
    return form_of(bits, blocks * _GGUF_BLOCK, _GGUF_BLOCK)


def of_gguf(data: Given, form: Grouped, affine: str) -> Iterator[Part | None]:
    size = _GGUF_BLOCK * form.bits // 8
    for rows in chunks(data.shape[0], form.inputs):
        blocks = data.read(rows).reshape(rows.stop - rows.start, form.inputs // _GGUF_BLOCK, -1)
        halves, codes = (
            blocks[..., :-size].copy().view("<f2").astype(np.float32),
            blocks[..., -size:],
        )
        # Q8_0's codes are signed, and a 4-bit block has its second half in the high bits.
        codes = codes ^ 128 if form.bits == 8 else np.concatenate([codes & 15, codes >> 4], axis=-1)
        scale = halves[..., 0]
        bias = halves[..., 1] if halves.shape[-1] > 1 else scale * -(2 ** (form.bits - 1))
        yield _exactly(Part(rows, codes.reshape(len(codes), -1), scale, bias), form.bits, affine)


@np.errstate(all="ignore")
def _exactly(part: Part, bits: int, affine: str) -> Part | None:
    scale, bias = (each.astype(np.float32) for each in part[2:])
    for row in np.flatnonzero(~np.isfinite(scale * (2**bits - 1) + bias).all(axis=1))[:1]:
        raise ValueError(
            f"row {part.rows.start + row} has a scale or a bias that is NaN or infinite, "
            "or gives values beyond float32"
        )
    is_held = all((each.astype(affine) == each).all() for each in (scale, bias))
    return part._replace(scale=scale, bias=bias) if is_held else None
