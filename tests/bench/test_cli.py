import errno
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import actop
from actop.bench import (
    baselines,
    convolutions,
    devices,
    embedding,
    products,
    subjects,
    sweep,
)
from actop.cli import main
from tests.support import ROOT, python

SMALL = ["--op", "tanh", "--shape", "3,50"]


def actop_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_bench_prints_and_writes(tmp_path, device):
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    done = actop_command("bench", *SMALL, "--op", "gelu", "--device", device, *files)
    assert done.exit_code == 0, done.output
    assert "tanh backward_from_output" in done.stdout
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["format_version"] == 1
    first = document["results"][0]
    times = first.pop("microseconds")
    assert first == {
        "operator": "tanh",
        "method": "forward",
        "shape": [3, 50],
        "dtype": "float32",
        "device": device,
        "bytes_moved": 1200,
    }
    assert list(times) == (
        ["numpy", "one_thread", "all_threads", "tuned"] if device == "cpu" else ["actop"]
    )
    assert min(times.values()) > 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_bench_in_other_dtypes(dtype, device):
    done = actop_command(
        "bench", "--op", "softrelu", "--shape", "999", "--dtype", dtype, "--device", device
    )
    assert done.exit_code == 0, done.output


OWN = """
import numpy as np, scipy.special as sp, actop
tanh = actop.activation(lambda x, *, k=2.0: np.arctan(k * x) + (1 - np.cos(x)) / x**2)
rough = actop.activation(lambda x: np.log(x) + np.floor(7 * x) + sp.gammaln(x) + x.round(1))
cell = actop.activation(lambda x, c, gain=1.2: (np.sinh(gain * x) * c, x.detach().relu() % c))
"""


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_bench_a_users_own(dtype, device, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = [f"--op=mine.own:{name}" for name in ("tanh", "rough", "cell")]
    options += ["--shape", 3000, "--dtype", dtype, "--device", device, "--json", "out.json"]
    done = actop_command("bench", *options)
    assert done.exit_code == 0, done.output
    last = json.loads((tmp_path / "out.json").read_text())["results"][-1]
    assert (last["operator"], last["method"]) == ("mine.own:cell", "backward")
    assert last["bytes_moved"] == 6 * 3000 * np.dtype(dtype).itemsize

    cell = sweep.Cell("mine.own:tanh", "forward", (3000,), "float32")
    with pytest.raises(sweep.WrongResultError):
        cell.checker(arrays := cell.arrays())("it", cell.baseline(*arrays) + 0.1)


@pytest.mark.parametrize("name", subjects.benchable())
def test_every_baseline_passes_the_check(name):
    for method, naive in baselines.baselines(name).items():
        cell = sweep.Cell(name, method, (999,), "float32")
        arrays = cell.arrays()
        for result in (naive(*arrays), getattr(actop.get(name), method)(*arrays)):
            cell.checker(arrays)("either", result)


def test_a_wrong_result_fails_the_run_and_writes_nothing(tmp_path, monkeypatch):
    wrong = actop.activation(lambda x: np.tanh(x) + 1e-5)
    monkeypatch.setattr(
        sweep.Cell, "call", lambda _, arrays, outs: partial(wrong, *arrays, out=outs[0])
    )
    done = actop_command("bench", *SMALL, "--json", tmp_path / "out.json")
    assert done.exit_code == 1
    assert "wrong result for tanh forward" in done.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "tan"], "the nearest are tanh"),
        (["--op", "threshold"], "needs a value for threshold"),
        (["--op", "no_such_module:f"], "No module named"),
        (["--op", "math:nothing"], "no attribute"),
        (["--op", "math:tanh"], "actop.activation"),
        (["--shape", "3,0"], "positive integers"),
        (["--json", "missing/out.json"], "cannot write"),
        (["--plot", "out.docx"], "name of a picture"),
    ],
)
def test_bad_options(arguments, message):
    done = actop_command("bench", *arguments)
    assert done.exit_code == 2
    assert message in done.output


def assert_one_line(arguments, message, stdout=subprocess.DEVNULL, **environment):
    command = [sys.executable, "-m", "actop", *arguments]
    env = os.environ | environment
    done = subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=env, cwd=ROOT
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode in (1, 2)
    assert message in line


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("9" * 5000, "memory"),
        ("99999,99999,99999", "memory"),
        ("1," * 70, "axes"),
        ("0", "positive"),
    ],
    ids=["digits", "size", "axes", "zero"],
)
def test_an_impossible_shape(shape, message):
    assert_one_line(["bench", "--shape", shape], message)


@pytest.mark.posix  # Windows guesses where any user's home would be
@pytest.mark.parametrize("command", [["info"], ["bench", *SMALL], ["tune"]])
def test_a_cache_folder_in_nobodys_home(command):
    assert_one_line(command, "ACTOP_CACHE_DIR", ACTOP_CACHE_DIR="~no-such-user/cache")


def test_a_cache_folder_that_is_a_file():
    assert_one_line(["tune"], "could not be kept", ACTOP_CACHE_DIR=__file__)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's device that is always full")
def test_a_full_disk(tmp_path):
    (tmp_path / "out.png").symlink_to("/dev/full")
    for file in (["--json", "/dev/full"], ["--plot", tmp_path / "out.png"]):
        assert_one_line(["bench", *SMALL, "--device", "cpu", *file], "No space left")
    with open("/dev/full", "w") as full:
        assert_one_line(["info"], "No space left", stdout=full)


def test_a_full_disk_keeps_the_earlier_file(tmp_path, monkeypatch):
    def half_written(path, content):
        path.write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.json").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", half_written)
    done = actop_command("bench", *SMALL, "--device", "cpu", "--json", tmp_path / "out.json")
    assert (done.exit_code, "out.json" in done.stderr) == (1, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_asking_for_a_missing_gpu():
    if not (problem := devices.gpu_problem()):
        pytest.skip("there is a GPU")
    done = actop_command("bench", "--device", "cuda")
    assert done.exit_code == 1
    assert problem in done.output


@pytest.mark.guest
def test_info_and_tune():
    text = python("-m", "actop", "info", OMP_NUM_THREADS="1").stdout
    for fact in ("numba", "-bit vectors", "1, limited by", "OMP_NUM_THREADS", "GPU:", "cache:"):
        assert fact in text
    text = python("-m", "actop", "tune", "--op", "tanh").stdout
    assert "parallel from" in text
    assert "tanh" in text


def _matmul(*arguments):
    return CliRunner().invoke(main, ["bench", "matmul", *map(str, arguments)])


@pytest.fixture
def small_products(monkeypatch):
    monkeypatch.setattr(products, "FOR_THE_CPU", ((70, 30, 90),))
    monkeypatch.setattr(products, "FOR_GPUS", ((80, 30, 90),))


@pytest.mark.parametrize("options", [[], ["--device", "cpu"], ["--devices", "cpu,cpu"]])
def test_matmul(small_products, tmp_path, options):
    done = _matmul(*options, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.svg")
    assert done.exit_code == 0, done.output
    assert "first call" in done.output
    single, double = json.loads((tmp_path / "a.json").read_text())["results"]
    assert (single["dtype"], double["dtype"]) == ("float32", "float64")
    assert single["shape"] == [70 if options or devices.entries_problem() else 80, 30, 90]
    operations = single["gflops"] * single["milliseconds"] * 1e6
    assert operations == pytest.approx(2 * np.prod(single["shape"]))
    assert "GFLOPS" in (tmp_path / "a.svg").read_text("utf-8")


def test_a_wrong_product_fails_the_run(small_products, monkeypatch):
    monkeypatch.setattr(actop, "matmul", lambda a, b, out, **_: np.matmul(a * 1.01, b, out=out))
    done = _matmul("--device", "cpu")
    assert done.exit_code == 1
    assert "is wrong" in done.output


def test_bad_options_of_matmul():
    for arguments, text in [
        (["--devices", "gpu"], "0,1,cpu"),
        (["--devices", "99"], "no GPU 99"),
        (["--device", "cpu", "--devices", "0"], "disagree"),
    ]:
        assert text in _matmul(*arguments).output
    assert "after its name" in CliRunner().invoke(main, "bench --device cpu matmul").output


def test_conv(tmp_path, monkeypatch, device):
    log = convolutions.LOG
    monkeypatch.setattr(convolutions, "LOG", [log[place] for place in (12, 16, 20, 21)])
    monkeypatch.setattr(convolutions, "MOST_FOR_THE_CPU", 1e9)
    files = ["--json", f"{tmp_path}/a.json", "--plot", f"{tmp_path}/a.svg"]
    done = CliRunner().invoke(main, ["bench", "conv", "--device", device, *files])
    assert done.exit_code == 0, done.output
    assert "= -242" in done.output
    assert (f"too long for a CPU:\n  {log[12].title}" in done.output) == (device == "cpu")
    small, _, refused = json.loads((tmp_path / "a.json").read_text())["results"][-3:]
    assert small["gflops"] * small["milliseconds"] * 1e6 == pytest.approx(2 * 8**3 * 6**2 * 3**2)
    assert (small["case"]["logged"], refused["gflops"]) == (0.000536, None)
    assert "GFLOPS" in (tmp_path / "a.svg").read_text("utf-8")


@pytest.mark.parametrize(("place", "text"), [(16, "is wrong"), (21, "was not refused")])
def test_a_wrong_convolution_fails_the_run(monkeypatch, place, text):
    monkeypatch.setattr(convolutions, "LOG", [convolutions.LOG[place]])
    monkeypatch.setattr(actop, "conv2d", lambda *_, out=None, **__: out is None or out.fill(0))
    done = CliRunner().invoke(main, "bench conv --device cpu")
    assert done.exit_code == 1
    assert text in done.output


@pytest.fixture
def small_bags(monkeypatch):
    cases = [embedding.Case(bits, batch=40, tables=3, rows=50) for bits in (4, 8)]
    monkeypatch.setattr(embedding, "CASES", cases)
    monkeypatch.setattr(embedding, "FOR_GPUS", cases)


def test_embedding(small_bags, tmp_path, device):
    files = ["--json", f"{tmp_path}/a.json", "--plot", f"{tmp_path}/a.svg"]
    done = CliRunner().invoke(main, ["bench", "embedding", "--device", device, *files])
    assert done.exit_code == 0, done.output
    assert f"{device}, INT4, B = 40, bags of 20" in done.output
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    moved = [row["gigabytes_per_second"] * row["microseconds"] * 1e3 for row in rows]
    assert moved == pytest.approx([40 * 3 * 128 * (2 + 10), 40 * 3 * 128 * (2 + 20)])
    assert "INT8" in (tmp_path / "a.svg").read_text("utf-8")


def test_a_wrong_bag_fails_the_run(small_bags, monkeypatch):
    call = actop.EmbeddingTables.__call__
    monkeypatch.setattr(actop.EmbeddingTables, "__call__", lambda *a, **k: call(*a, **k) * 1.01)
    done = CliRunner().invoke(main, "bench embedding --device cpu")
    assert done.exit_code == 1
    assert "are wrong" in done.output
