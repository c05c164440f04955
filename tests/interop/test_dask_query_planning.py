"""Dask's other array class, which a setting chooses before `dask.array` is first imported."""

import pytest

from tests.support import script


def test_operators_and_layers_under_query_planning():
    pytest.importorskip("dask.array")
    script(
        """
        import dask
        dask.config.set({"array.query-planning": True, "array.chunk-size": "256B"})
        import dask.array as da, numpy as np, actop

        draw = np.random.default_rng(0).standard_normal
        arrays = draw((8, 12)), draw((6, 12)), draw((4, 3, 5, 5))
        lazy = [da.from_array(array, chunks=3) for array in arrays]
        assert "_array_expr" in type(lazy[0]).__module__
        for call in [
            lambda x, w, images: [actop.softmax(x), actop.softmax(x, axis=0), actop.logsumexp(x)],
            lambda x, w, images: [actop.logsumexp.backward(x[:, 0], x)],
            lambda x, w, images: actop.layer_norm.backward(x, x, w[0], arrays[1][1]),
            lambda x, w, images: [actop.linear(x, w, w[:, 0]), actop.matmul(x, w[0])],
            lambda x, w, images: [actop.conv2d(images, images[:2], padding=1)],
        ]:
            for y, expected in zip(call(*lazy), call(*arrays), strict=True):
                assert y.shape == expected.shape
                np.testing.assert_allclose(y.compute(), expected, atol=1e-12)
        assert max(actop.softmax(lazy[0]).chunks[0]) < 3  # cut finer, as the rows grew
        try:
            actop.prelu.jacobian(lazy[0], 0.5, wrt="weight")
        except TypeError as error:
            assert "array.query-planning" in str(error)
        else:
            assert hasattr(da.Array, "__setitem__")
        """
    )
