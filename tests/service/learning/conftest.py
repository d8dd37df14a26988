from uuid import uuid4

import pytest

from bidsight_training.simulator import WORLDS, Simulator
from tests.service.learning.parts import redis_server


@pytest.fixture(scope="session")
def server():
    """A Redis that tests share, each in a namespace of its own."""
    with redis_server() as running:
        yield running


@pytest.fixture
def namespace():
    return uuid4().hex


@pytest.fixture
def market():
    """The market on which the shared bundle was trained, past the auctions of its log."""
    simulator = Simulator(WORLDS["informed"], seed=1)
    simulator.draw(200_000)
    return simulator
