from typing import Any, NamedTuple

import pytest

from tests.kinds import KINDS, marked


class Kind(NamedTuple):
    name: str
    send: Any
    fetch: Any


@pytest.fixture(params=marked(KINDS))
def kind(request):
    return Kind(request.param, *KINDS[request.param]())
