from tests.engine.conftest import cache_folder  # noqa: F401
