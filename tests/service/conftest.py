import pytest

from bidsight_models.scorer import Scorer
from tests.service.harness import serve


@pytest.fixture(scope="session")
def service(bundle_path):
    """A service with default settings that nothing has taught."""
    with serve(bundle_path) as running:
        yield running


@pytest.fixture(scope="session")
def scorer(bundle_path):
    return Scorer(bundle_path)
