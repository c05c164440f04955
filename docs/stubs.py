"""Writes the package's type stub, with each operator's own signature: python docs/stubs.py"""

import inspect
import subprocess
import sys
from pathlib import Path

import actop
from actop.operator import functor_of

STUB = Path(actop.__file__).with_suffix(".pyi")
HEAD = """# Written by docs/stubs.py.
from typing import Any, TypeAlias

from actop import nn as nn
"""


def hint(kind):
    return "_Axes" if kind is tuple else kind.__name__


def method(name, arrays, signature, *extra):
    defaults = {key: f" = {value!r}" for key, value in signature.defaults.items()}
    keywords = [f"{k}: {hint(kind)}{defaults.get(k, '')}" for k, kind in signature.kinds.items()]
    optional = {key: f" = {value!r}" for key, value in signature.input_defaults.items()}
    arguments = [
        *(f"{array}: Any{optional.get(array, '')}" for array in arrays),
        "*",
        *keywords,
        *extra,
    ]
    arguments += ["out: Any = None", "accumulate: bool = False"]
    return f"    def {name}(self, {', '.join(arguments)}) -> Any:"


def operator_class(operator):
    functor, doc = functor_of(operator), f'        """{inspect.getdoc(operator)}"""'
    signature, inputs = functor.signature, functor.signature.inputs
    lines = [f"class _{operator.__name__}(Operator):", method("__call__", inputs, signature), doc]
    lines += ["    forward = vjp = __call__"]
    lines += [method("backward", ("dy", *inputs), signature, "wrt: _Wrt = None") + " ..."]
    lines += [method("value_and_grad", inputs, signature, "wrt: _Wrt = None") + " ..."]
    lines += ["    hessian = jacobian = value_and_grad"]
    if functor.has_backward_from_output:
        lines += [method("backward_from_output", ("dy", "y"), signature) + " ..."]
    return lines


def stub():
    lines, public = [HEAD], {name: getattr(actop, name) for name in actop.__all__}
    operators = {name: value for name, value in public.items() if isinstance(value, actop.Operator)}
    for name in public.keys() - operators.keys():
        lines.append(f"from {public[name].__module__} import {name} as {name}")
    lines += ["", "__version__: str", f"__all__ = {actop.__all__}"]
    lines += ["_Wrt: TypeAlias = str | int | tuple[str | int, ...] | None"]
    lines += ["_Axes: TypeAlias = int | tuple[int, ...] | None"]
    for name, operator in operators.items():
        lines += operator_class(operator) * (name == operator.__name__)
        lines.append(f"{name}: _{operator.__name__}")
    text = "\n".join(lines)
    for command in (["check", "--select", "I", "--fix-only"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", STUB]
        text = subprocess.check_output(ruff, input=text, encoding="utf-8", cwd=STUB.parent)
    return text


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
