import re

import numpy as np
import pytest

from tests.support import ROOT, python


def output_of(name, *arguments):
    return python(ROOT / "examples" / name, *arguments).stdout


def percentages(text):
    return [float(figure) for figure in re.findall(r"([\d.]+)%", text)]


def test_mlp_digits():
    with_numpy, with_actop = percentages(output_of("mlp_digits.py"))
    assert with_actop > 95
    assert with_actop == pytest.approx(with_numpy, abs=0.5)


def test_cnn_digits():
    assert percentages(output_of("cnn_digits.py"))[0] > 96


def test_custom_activation():
    rows = [row.split() for row in re.findall(r"\[(.*)\]", output_of("custom_activation.py"))]
    expected = [[0.5, 1, 2], [0.2, 0.5, 0.8], [0.7, 1.3, 1], [0, 1, 0]]
    np.testing.assert_allclose(np.array(rows, float), expected, rtol=1e-6)


def test_dask_cluster():
    x, weights = np.polynomial.hermite_e.hermegauss(60)
    y = x * np.tanh(np.logaddexp(0, x))
    expected = np.average([y, x * y], axis=1, weights=weights)  # E[f'(x)] = E[x f(x)]
    printed = [float(figure) for figure in re.findall(r"\d\.\d+", output_of("dask_cluster.py"))]
    assert printed == pytest.approx(expected, abs=0.006)


def test_quantized_digits():
    in_float, _, trained, packed, exported = percentages(output_of("quantized_digits.py"))
    assert trained > 94
    assert trained > in_float - 2
    assert exported == packed == trained


def test_patch_gpt2():
    huggingface_hub = pytest.importorskip("huggingface_hub")
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        pytest.skip("huggingface.co cannot be reached")
    text = output_of("patch_gpt2.py", 24)
    assert "patched 6 modules" in text
    assert all(
        float(error) < 1e-3
        for error in re.search(r"logits (\S+), worst gradient (\S+)", text).groups()
    )


def test_logistic_fit():
    from sklearn.datasets import load_breast_cancer
    from sklearn.linear_model import LogisticRegression

    printed = np.array(re.findall(r"(\S+) \+- (\S+)", output_of("logistic_fit.py")), float)
    x, target = load_breast_cancer(return_X_y=True)
    x = np.column_stack([np.ones(len(x)), x[:, [0, 1, 4]]])
    model = LogisticRegression(C=1e20, fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    variances = model.fit(x, target == 0).predict_proba(x).prod(1)
    errors = np.sqrt(np.diag(np.linalg.inv(x.T * variances @ x)))
    np.testing.assert_allclose(printed.T, [model.coef_[0], errors], rtol=2e-3)


def test_recommender():
    figures = map(float, re.findall(r"\d+\.\d+", output_of("recommender.py")))
    size, size8, mean8, _, size4, mean4, _ = figures
    assert size > 3.7 * size8 > 6.9 * size4
    assert 0 < 8 * mean8 < mean4 < 0.04
