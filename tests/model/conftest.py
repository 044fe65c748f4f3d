import os

import pytest
from model.player import Player


@pytest.fixture(scope="session")
def player(tmp_path_factory, quick_clients):
    if not hasattr(os, "fork"):
        pytest.skip("The model-based test needs fork.")
    return Player(lambda: tmp_path_factory.mktemp("scenario"))
