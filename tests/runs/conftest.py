import shutil
import signal

import pytest

from tests.runs.runs import Disturbance, atlas, sending, write_recipe


@pytest.fixture(autouse=True)
def plan():
    """What `Disturbance` is to do. A shell may have started the tests with Ctrl-C ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield Disturbance.plan
    signal.signal(signal.SIGINT, earlier)
    Disturbance.plan.clear()


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The folder of a finished run. Do not change it."""
    root = tmp_path_factory.mktemp("uninterrupted")
    assert atlas("fit", "--config", write_recipe(root), "--run_name", "run") == 0
    return root / "runs" / "run"


@pytest.fixture(scope="session")
def _stopped_once(tmp_path_factory):
    root = tmp_path_factory.mktemp("stopped")
    Disturbance.plan["step", 4] = sending(signal.SIGTERM)
    assert atlas("fit", "--config", write_recipe(root), "--run_name", "run") == 143
    return root / "runs" / "run"


@pytest.fixture
def stopped(_stopped_once, tmp_path):
    """The folder of a run that stopped after step 5, where `recipe` would have put it."""
    return shutil.copytree(_stopped_once, tmp_path / "runs" / "run")
