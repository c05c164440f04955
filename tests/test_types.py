"""What mypy makes of a user's program."""

import re
import runpy

from mypy import api

from tests.support import ROOT

PROGRAM = """
import numpy as np
import actop

x = np.ones(3)
own = actop.activation(lambda x, bias, *, k=1.0: x * k + bias)
anything: list[actop.Operator] = [actop.elu, own, own.grad(), actop.get("swish")]

actop.elu(x, alpha=1, out=x, accumulate=True)
actop.softrelu.grad().grad()(x, beta=2.0)
actop.snake.backward(1.0, x, alpha=x, wrt=("x", "alpha"))
actop.tanh.backward_from_output(x, x)
actop.nn.Activation(actop.gelu)
actop.set_num_threads(len(actop.names()) + len(actop.__version__))
own(x, 2, k=3.0)
actop.linear(x, x, activation=own, devices=[0, "cpu"])
actop.matmul.vjp(x, x, activation="relu")[1](x, wrt="a")
own(x, x, out=x)

actop.gleu(x)  # wrong
actop.elu(x, aplha=1.0)  # wrong
actop.elu(x, aplha=1.0, out=x)  # wrong
actop.elu.backward(x, x, aplha=1.0)  # wrong
actop.elu.forward(x, 1.0)  # wrong
actop.elu.grad()(x, alpha="1")  # wrong
actop.relu()  # wrong
actop.threshold(x, threshold=0)  # wrong
actop.matmul(x, x, alpha=2.0)  # wrong
own(x)  # wrong
own(x, x, kk=2.0)  # wrong
"""


def test_mypy_finds_the_mistakes_and_nothing_else(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    (tmp_path / "program.py").write_text(PROGRAM)
    report = api.run(["--platform=linux", str(tmp_path / "program.py")])[0]
    found = set(map(int, re.findall(r":(\d+): error:", report)))
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, report


def test_the_stub_is_current():
    stubs = runpy.run_path(str(ROOT / "docs/stubs.py"))
    assert stubs["STUB"].read_text("utf-8") == stubs["stub"]()
