from tests.attention.conftest import backend, emulated, kind  # noqa: F401
