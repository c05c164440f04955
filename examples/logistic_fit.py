"""A logistic regression with standard errors, on the Wisconsin breast cancer data."""

import numpy as np
from scipy.optimize import minimize
from sklearn.datasets import load_breast_cancer

import actop

FEATURES = ["mean radius", "mean texture", "mean smoothness"]


@actop.activation
def nll(x, is_malignant, p):
    intercept, *slopes = p
    z = intercept + sum(slope * x[:, d] for d, slope in enumerate(slopes))
    return (actop.softplus(z) - is_malignant * z).sum()


def main():
    cancer = load_breast_cancer()
    x = cancer.data[:, [list(cancer.feature_names).index(name) for name in FEATURES]]
    data = x, cancer.target == 0
    fit = minimize(
        lambda p: nll.value_and_grad(*data, p, wrt="p"),
        np.zeros(1 + len(FEATURES)),
        jac=True,
        hess=lambda p: nll.hessian(*data, p, wrt="p"),
        method="trust-exact",
    )
    errors = np.sqrt(np.diag(np.linalg.inv(nll.hessian(*data, fit.x, wrt="p"))))
    for name, estimate, error in zip(["intercept", *FEATURES], fit.x, errors, strict=True):
        print(f"{name:16} {estimate:9.4f} +- {error:.4f}")


if __name__ == "__main__":
    main()
