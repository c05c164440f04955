import pytest
import torch

from tests.layers.conftest import kind  # noqa: F401


@pytest.fixture(autouse=True)
def _exact_products_on_one_thread():
    """On tensors this small, torch's other threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.set_num_threads(threads)
