from tests.checkpoint.conftest import path  # noqa: F401
