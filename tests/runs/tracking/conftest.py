import pytest
import wandb


@pytest.fixture(autouse=True)
def _own_wandb_folders(tmp_path, monkeypatch):
    """A user who has never used W&B. The client stays offline, as in all tests."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("API_KEY", "IDENTITY_TOKEN_FILE", "BASE_URL", "PROJECT", "ENTITY", "DIR", "NAME"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    yield
    wandb.finish()
    wandb.teardown()
