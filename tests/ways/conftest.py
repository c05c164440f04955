import pytest
import torch

from tests.layers.conftest import kind  # noqa: F401


@pytest.fixture(autouse=True)
def _exact_products():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
