import pytest


@pytest.fixture(scope="package", autouse=True)
def cache_folder(tmp_path_factory):
    """Keep the tiny models' conversions out of the user's cache folder."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARMFRONT_CACHE_DIR", str(folder))
        yield folder
