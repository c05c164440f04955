"""What each release stored still opens, and computes what it computed then."""

import json
import operator
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import actop
from actop.bench import convolutions, embedding, products
from actop.cli import main
from tests.stored import write, write_embedding, write_gated, write_operators, write_quantized

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/model.pt"))
EMBEDDINGS = sorted(path.parent for path in Path(__file__).parent.glob("*/tables.pickle"))
QUANTIZED = sorted(path.parent for path in Path(__file__).parent.glob("*/weights.pickle"))
GATED = sorted(path.parent for path in Path(__file__).parent.glob("*/gated.pt"))
OPERATORS = sorted(path.parent for path in Path(__file__).parent.glob("*/lambda.pickle"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def assert_as_stored(results, path, tolerance):
    with np.load(path) as stored:
        for actual, expected in zip(results, stored.values(), strict=True):
            atol = tolerance * abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)


def test_a_pickled_model(folder):
    model = torch.load(folder / "model.pt", weights_only=False)
    assert_as_stored(write.model_results(model), folder / "model.npz", 1e-5)
    again = pickle.loads(pickle.dumps(model))
    assert_as_stored(write.model_results(again), folder / "model.npz", 1e-5)
    snake, quantizer = model[9], model[12]
    assert (snake.operator, snake.held, snake.free) == (actop.snake, ("alpha",), ("x",))
    assert (model[8].options, quantizer.scale_shape) == ({"approximate": "tanh"}, (1, 4))


def test_a_state_dict(folder):
    model = write.make_model()
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_as_stored(write.model_results(model), folder / "model.npz", 1e-5)


@pytest.mark.parametrize("stored", EMBEDDINGS, ids=lambda folder: folder.name)
def test_embedding_tables_and_bags(stored):
    tables = pickle.loads((stored / "tables.pickle").read_bytes())
    assert (tables.shapes, tables.bits) == (((7, 6), (5, 3), (4, 20)), (4, 8, 8))
    bag = write_embedding.make_bag()
    bag.load_state_dict(torch.load(stored / "bag_state_dict.pt"))
    for each in (bag, torch.load(stored / "bag.pt", weights_only=False)):
        assert_as_stored(write_embedding.results(tables, each), stored / "embedding.npz", 1e-6)


@pytest.mark.parametrize("stored", QUANTIZED, ids=lambda folder: folder.name)
def test_quantized_weights_and_their_module(stored):
    weights = pickle.loads((stored / "weights.pickle").read_bytes())
    assert [(each.bits, each.group_size) for each in weights] == [(4, 16), (8, None), (4, 32)]
    module = write_quantized.make_module()
    module.load_state_dict(torch.load(stored / "linear_state_dict.pt"))
    for each in (module, torch.load(stored / "linear.pt", weights_only=False)):
        assert_as_stored(write_quantized.results(weights, each), stored / "quantized.npz", 1e-6)


@pytest.mark.parametrize("stored", GATED, ids=lambda folder: folder.name)
def test_a_gated_mlp(stored):
    model = torch.load(stored / "gated.pt", weights_only=False)
    assert type(model[0]).__name__ == "GatedMLP"
    assert_as_stored(write_gated.results(model), stored / "gated.npz", 1e-5)


def test_public_names(folder):
    public = pickle.loads((folder / "public.pickle").read_bytes())
    assert len(public) > 40
    for name, value in public.items():
        assert value is operator.attrgetter(name)(actop)
    assert pickle.loads((folder / "method.pickle").read_bytes()) == actop.elu.backward


@pytest.mark.parametrize("file", ["script_unused.pickle", "script_used.pickle"])
@pytest.mark.parametrize("by", ["code", "name"])
def test_a_scripts_operators(folder, file, by, monkeypatch):
    content = (folder / file).read_bytes()
    if by == "name":  # as under another Python, where the script must define them again
        monkeypatch.setattr(sys.implementation, "cache_tag", "another")
        for name in ("grow", "gated"):
            monkeypatch.setattr(sys.modules["__main__"], name, getattr(write, name), raising=False)
    elif sys.implementation.cache_tag.encode() not in content:
        pytest.skip("its code is for another Python")
    grow, gated = pickle.loads(content)
    assert (grow is write.grow, grow.__name__) == (by == "name", "grow")
    assert_as_stored(write.script_results(grow, gated), folder / "script.npz", 1e-14)


def load_with_code(path):
    content = path.read_bytes()
    if sys.implementation.cache_tag.encode() not in content:
        pytest.skip("its code is for another Python")
    return pickle.loads(content)


@pytest.mark.parametrize("stored", OPERATORS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", write_operators.make_operators())
def test_an_operators_traced_graphs(stored, name):
    loaded = load_with_code(stored / f"{name}.pickle")
    assert_as_stored(write_operators.operator_results(loaded), stored / f"{name}.npz", 1e-14)
    if name == "script":  # a variant that was never traced comes from the stored code
        assert loaded(0.5, power=3) == write_operators.damped(0.5, power=3)


@pytest.mark.parametrize("stored", OPERATORS, ids=lambda folder: folder.name)
def test_a_layer(stored):
    layers = pickle.loads((stored / "layers.pickle").read_bytes())
    assert layers == [actop.linear, actop.matmul, actop.conv2d]
    layer = load_with_code(stored / "layer.pickle")
    assert_as_stored(write_operators.layer_results(layer), stored / "layer.npz", 1e-14)


def form(value):
    if isinstance(value, dict):
        return {key: form(entry) for key, entry in value.items()}
    return [*map(form, value)] if isinstance(value, list) else type(value)


@pytest.mark.parametrize("stored", OPERATORS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("table", write_operators.TABLES)
def test_a_layer_benchmarks_json_keeps_its_form(stored, table, tmp_path, monkeypatch):
    monkeypatch.setattr(products, "FOR_THE_CPU", ((70, 30, 90),))
    monkeypatch.setattr(convolutions, "LOG", convolutions.LOG[20:22])  # the second is refused
    monkeypatch.setattr(embedding, "CASES", [embedding.Case(4, batch=40, tables=3, rows=50)])
    bench = ["bench", table, "--device", "cpu", "--json", f"{tmp_path}/{table}.json"]
    assert CliRunner().invoke(main, bench).exit_code == 0
    old, new = (json.loads((place / f"{table}.json").read_text()) for place in (stored, tmp_path))
    assert (new.keys(), new["format_version"]) == (old.keys(), old["format_version"])
    assert form(new["machine"]) == form(old["machine"])
    assert new["results"]
    assert all(row in form(old["results"]) for row in form(new["results"]))


def test_the_benchmarks_json_keeps_its_form(folder, tmp_path):
    bench = ["bench", "--op", "tanh", "--shape", "3,50", "--device", "cpu"]
    assert CliRunner().invoke(main, [*bench, "--json", f"{tmp_path}/bench.json"]).exit_code == 0
    stored, new = (json.loads((place / "bench.json").read_text()) for place in (folder, tmp_path))
    assert form(new) == form(stored)
    for document in (stored, new):
        del document["machine"]
        for row in document["results"]:
            del row["microseconds"]
    assert new == stored
