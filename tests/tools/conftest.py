import pytest
import torch

from tests.tools.subjects import SUBJECTS


@pytest.fixture(params=SUBJECTS)
def subject(request):
    torch.manual_seed(0)
    return SUBJECTS[request.param]()


@pytest.fixture(autouse=True)
def _exact_products_and_a_fresh_compiler():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
