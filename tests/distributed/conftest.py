import pytest

from tests.distributed.ranks import CARRIERS, Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory, pytestconfig):
    """The workers share a disk cache, so a program that all of them run is compiled once."""
    pool = Ranks(tmp_path_factory.mktemp("ranks"), pytestconfig.cache.mkdir("ranks"))
    yield pool
    pool.stop()


@pytest.fixture(params=CARRIERS)
def carrier(request):
    return request.param
