import copy
import pickle

import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster

import actop
from tests.support import python, script


def test_built_in_operators_pickle_by_their_public_name():
    assert pickle.dumps(actop.softrelu, 0) == b"cactop\nsoftplus\np0\n."
    assert pickle.loads(b"cactop\nsoftplus\np0\n.") is actop.softplus


def test_copies_are_the_operator_itself():
    operator = actop.activation(lambda x: x)
    assert (
        copy.copy(operator)
        is copy.deepcopy(operator)
        is pickle.loads(pickle.dumps(operator))
        is operator
    )


def test_an_importable_operator_pickles_by_name(tmp_path):
    (tmp_path / "mine.py").write_text("import actop\ntwice = actop.activation(lambda x: 2 * x)\n")
    script(f"""
        import pickle, sys
        sys.path.insert(0, {str(tmp_path)!r})
        import mine
        assert pickle.dumps(mine.twice, 0) == b"cmine\\ntwice\\np0\\n."
    """)


SENDER = """
import pickle, sys, numpy as np, actop
gain = 3
@actop.activation
def grow(x, *, rate=1.0): return gain * np.exp(rate * x)
@grow.derivative
def _(x, *, rate): return 10 * grow(x, rate=rate)
outer = actop.activation(lambda x: grow(x, rate=2.0) + 1)
outer(0.0)
gain = 4
open(sys.argv[1], "wb").write(pickle.dumps(outer))
"""


def test_a_scripts_operators_travel_with_their_derivatives(tmp_path):
    python("-c", SENDER, tmp_path / "sent")
    operator = pickle.loads((tmp_path / "sent").read_bytes())
    assert (operator(0.0), operator.backward(1.0, 0.0)) == (4, 30)


def test_equal_operators_load_apart(tmp_path):
    script(f"""
        import pickle, actop
        pair = [actop.activation(lambda x: 2 * x) for _ in range(2)]
        open({str(tmp_path / "sent")!r}, "wb").write(pickle.dumps(pair))
    """)
    first, second = pickle.loads((tmp_path / "sent").read_bytes())
    first.derivative(lambda x: 7)
    again, _ = pickle.loads((tmp_path / "sent").read_bytes())
    assert [each.backward(1.0, 0.0) for each in (first, second, again)] == [7, 2, 2]


def test_on_a_cluster_of_worker_processes(rng):
    gain = 0.5
    operator = actop.activation(lambda x, bias: gain * actop.tanh(x + bias))
    x, bias = rng.normal(size=(60, 40)), rng.normal(size=40)
    lazy = da.from_array(x, (25, 30))
    options = {
        "n_workers": 2,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(processes=True, **options) as cluster, Client(cluster):
        y, (dx, dbias) = da.compute(operator(lazy, bias), operator.backward(lazy, lazy, bias))
    expected = x * gain / np.cosh(x + bias) ** 2
    assert y == pytest.approx(gain * np.tanh(x + bias))
    assert dx == pytest.approx(expected)
    assert dbias == pytest.approx(expected.sum(0))
