"""Helpers that several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

import actop
from actop.arrays.execute import forget_plans
from actop.arrays.op import as_returned, as_tuple

ROOT = Path(__file__).parent.parent
HALVES = [torch.float16, torch.bfloat16]
DTYPES = [*HALVES, torch.float32, torch.float64]
ALONG = ["softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm"]
OPERATORS = [
    name
    for name in actop.names()
    if actop.get(name).__name__ == name and name not in [*ALONG, "cross_entropy"]
]
ACTIVATIONS = [name for name in OPERATORS if not name.startswith("fake_quantize")]


def python(*arguments, timeout=300, **environment):
    """Runs Python in a process of its own, and fails the test unless it succeeds."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8", **environment}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def script(text, **environment):
    return python("-c", textwrap.dedent(text), **environment)


def python_frames(call):
    """The names of the Python functions that `call` runs. On the short path there are none."""
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames[1:]


def assert_planned_once(call):
    """Makes a call twice, of which only the first may be routed and checked. Gives both results."""
    forget_plans()
    results = []
    first, second = (set(python_frames(lambda: results.append(call()))) for _ in range(2))
    assert {"route", "plan_call"} <= first
    assert second.isdisjoint({"route", "plan_call"})
    return results


def bits(array):
    if isinstance(array, torch.Tensor):
        kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[array.itemsize]
        return array.detach().view(kind).cpu().numpy()
    array = np.asarray(array)
    return array.view(f"i{array.itemsize}")


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(bits(actual), bits(expected), strict=True)


def assert_as_undecorated(formula, *tensors):
    """An operator has its function's values and gradients, eagerly and under torch.func."""
    operator = actop.activation(formula)
    floats = [place for place, x in enumerate(tensors) if x.is_floating_point()]

    def on_floats(function):
        def call(*xs):
            given = dict(zip(floats, xs, strict=True))
            return as_tuple(function(*(given.get(place, x) for place, x in enumerate(tensors))))

        return call

    xs = [tensors[place] for place in floats]
    expected, backward = torch.func.vjp(on_floats(formula), *xs)
    dys = tuple(map(torch.randn_like, expected))
    gradients = backward(dys)
    torch.testing.assert_close(as_tuple(operator(*tensors)), expected)
    found = operator.backward(as_returned(dys), *tensors, wrt=tuple(floats))
    torch.testing.assert_close(found, gradients)
    values, backward = torch.func.vjp(on_floats(operator), *xs)
    torch.testing.assert_close((values, backward(dys)), (expected, gradients))
