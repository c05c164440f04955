"""Every function of the register and every built-in, and inputs that reach all their tails."""

import inspect
import math
from collections import defaultdict
from functools import cache

import numpy as np
import torch
from torch import nn

import actop
from actop.arrays.op import as_returned, as_tuple
from actop.functor.element import unwrap, wrap
from actop.functor.records import RECORDS
from actop.operator import functor_of
from perf.accuracy.functions import FUNCTIONS
from tests.support import ALONG, OPERATORS

ROW = 4
_OUTPUTS = 32
_OF_OTHER_SHAPES = "cross_entropy", "gather", "take_along_axis", "expand_dims", "squeeze"

# The arguments of the functions that do not simply take x, y and y in turn.
_ARGUMENTS = {
    **dict.fromkeys(
        ["and", "or", "xor", "bitwise_and", "bitwise_or", "bitwise_xor"],
        lambda x, y: (x > 0, y < 1),
    ),
    **dict.fromkeys(["layer_norm", "rms_norm"], lambda x, y: (x, (ROW,))),
    "invert": lambda x, y: (x > y,),
    "where": lambda x, y: (x > 0, x, y),
    "masked_fill": lambda x, y: (x, y > 0, y),
    "select": lambda x, y: ([x > 1, y > 1], [x, y]),
    "polyval": lambda x, y: ([2, 1e-9, 0], x),
    "clip": lambda x, y: (x, y, 2),
    "astype": lambda x, y: (x, np.float16),
    "bfloat16": lambda x, y: (x, torch.bfloat16),
    "polygamma": lambda x, y: (2, x),
    "actop.threshold": lambda x, y: (x, 0.5, -2.0),
}


def _results(record, x, y):
    parameters = record._signature().parameters
    needed = [p for p in parameters.values() if p.default is inspect.Parameter.empty]
    count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in needed)
    arguments = _ARGUMENTS.get(record.name, lambda x, y: (x, y, y)[:count])(x, y)
    result = record.graph(*arguments, **{k: -1 for k in ("axis", "dim") if k in parameters})
    return [each for each in as_tuple(result) if each is not None]


def _operator(records):
    def formula(x, y):
        return as_returned([wrap(v) for each in records for v in _results(each, *unwrap((x, y)))])

    return actop.activation(formula)


def built_in(name):
    """As a function of two tensors."""
    operator = actop.get(name)
    count = len(functor_of(operator).signature.inputs)
    options = {"threshold": 0.5, "value": -2.0} if name == "threshold" else {}
    return lambda x, y: operator(*(x, y, y)[:count], **options)


@cache
def everything():
    """Functions of two tensors, by the names of their results.

    The register's are outputs of a few operators, since each of those takes a kernel.
    """
    groups = defaultdict(list)
    for record in RECORDS.values():
        if (record.numpy or record.scipy or record.torch) and record.name not in _OF_OTHER_SHAPES:
            variant = functor_of(_operator([record])).variant({})
            program = variant.forward()
            groups[variant.is_shaped, program.asks_for_double()].append(
                (record, len(program.outputs))
            )
    functions = {
        tuple(record.name for record, count in group[start:][:_OUTPUTS] for _ in range(count)): (
            _operator([record for record, _ in group[start:][:_OUTPUTS]])
        )
        for group in groups.values()
        for start in range(0, len(group), _OUTPUTS)
    }
    return functions | {(name,): built_in(name) for name in (*OPERATORS, *ALONG)}


class Together(nn.Module):
    """Gives the results of all these functions."""

    def __init__(self, functions):
        super().__init__()
        self.functions = list(functions)

    def forward(self, x, y):
        return tuple(each for function in self.functions for each in as_tuple(function(x, y)))


def operands(dtype):
    """Rows of x and y: every pair of special values, and then x over its whole range."""
    info, rng = torch.finfo(dtype), np.random.default_rng(0)
    special = np.array([0, 1e-30, 1e-8, 0.1, 0.5, 1, 2, 3, 8, 30, 100, 1e3, 1e30, math.inf])
    pairs = [each.ravel() for each in np.meshgrid(*[np.r_[special, -special, math.nan, 7]] * 2)]
    sizes = np.r_[
        np.geomspace(info.tiny, info.max / 2, 400),
        np.geomspace(1e-9, 800, 800),
        rng.uniform(0, 6, 400),
        np.arange(1, 41) * math.pi / 2,
        2.0 ** np.arange(-20, 20) * (1 - info.eps / 2),
        10.0 ** np.arange(-8, 12),
    ]
    x = np.r_[sizes, -sizes]
    y = rng.standard_normal(len(x)) ** 3 * np.where(
        np.arange(len(x)) % 2, 1, np.clip(x, -1e30, 1e30)
    )
    x, y = (torch.tensor(np.r_[a, b]).to(dtype) for a, b in zip(pairs, (x, y), strict=True))
    return x.view(-1, ROW), y.where(~(y.abs() < info.tiny) | (y == 0), 1).view(-1, ROW)


def _slack(name, x, y, exact):
    """What a function may be off by, beyond 16 ULP of its result."""
    name, info = name.removeprefix("actop.").removeprefix("torch."), torch.finfo(x.dtype)
    name = name.removeprefix("scipy.")
    if name in ("erfc", "erfcx", "ndtr", "log_ndtr", "gelu", "geglu"):  # x^2 is rounded
        return 2 * info.eps * x.clamp(-40, 40) ** 2 * exact.abs()
    if name in ("logaddexp", "logaddexp2"):  # the rest may cancel the larger
        return 4 * info.eps * torch.maximum(x, y).abs()
    if name in ("gammaln", "digamma", "polygamma"):  # on the left, they are reflected
        return 16 * info.eps * (x < 0).to(x.dtype)
    if name == "betaln":  # its terms cancel where it passes through zero
        return 16 * info.eps * FUNCTIONS[name].terms(x, y).to(x.dtype)
    if name == "layer_norm":
        return 16 * info.eps * (1 + y.abs().nan_to_num(0, 0))
    if name == "std":  # its square may be subnormal
        return info.tiny**0.5
    return 4 * info.eps * (name == "logsumexp")  # its logarithm may cancel the largest


def misses(found, x, y, rough=()):
    """By name, an input at which one of `everything` is over 16 ULP from actop's kernel.

    The `rough` built-ins count the ULP of 1 too, and only moderate inputs.
    """
    info, wrong = torch.finfo(x.dtype), {}
    names = [name for names in everything() for name in names]
    for name, got, exact in zip(names, found, Together(everything().values())(x, y), strict=True):
        assert (got.shape, got.dtype) == (exact.shape, exact.dtype), name
        got, exact = (each.view(len(x), -1).expand_as(x) for each in (got, exact))
        bound = 16 * info.eps * exact.abs() + _slack(name, x, y, exact) + 1e3 * info.tiny
        is_right = ((got - exact).abs() <= bound.nan_to_num(0, 0)) | (got == exact)
        is_right |= got.isnan() & exact.isnan()
        if name in rough:
            is_moderate = ((x.abs() <= 1e3) & (y.abs() <= 1e3)).all(-1, keepdim=True)
            is_right |= ~is_moderate | (
                (got - exact).abs() <= bound + 16 * info.eps * (1 + y.abs())
            )
        if name.endswith(("mean", "var", "std")):  # a kernel adds a row up in float64
            is_right |= x.nan_to_num(0, 0, 0).abs().sum(-1, keepdim=True).isinf()
        if not is_right.all():
            wrong[name] = [each[~is_right][0].item() for each in (x, y, got, exact)]
    return wrong
