"""Each kind of kernel gives the right result here, alone and with its tasks on threads."""

import numpy as np
import pytest

from actop.bench.sweep import parallel
from perf import arm

KINDS = arm.kinds()


@pytest.mark.parametrize("threads", ["never", "always"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.guest
def test_a_kind_of_kernel(kind, threads):
    call, expected = KINDS[kind]
    with parallel(threads):
        np.testing.assert_allclose(call(), expected, atol=1e-5 * abs(expected).max())
