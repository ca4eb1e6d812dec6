import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test sees the user's cache, or another run's."""
    os.environ["HYBRID_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
