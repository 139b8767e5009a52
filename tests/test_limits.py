import pytest

from lightning_atlas import limits
from lightning_atlas.errors import InputError


def test_a_containers_limit_counts_as_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MEMORY_LIMIT", tmp_path / "memory.max")
    machine = limits.memory_size()
    (tmp_path / "memory.max").write_text("max\n")
    assert limits.memory_size() == machine
    (tmp_path / "memory.max").write_text("500000000\n")
    limits.require_memory(5e8, "The job", "Shrink it.")
    with pytest.raises(InputError, match=r"needs about 0\.6 GB of memory, and there are 0\.5 GB"):
        limits.require_memory(6e8, "The job", "Shrink it.")


def test_disk_space_is_checked_before_the_folder_exists(tmp_path):
    limits.require_disk(1, tmp_path / "a" / "b", "The job", "Shrink it.")
    with pytest.raises(InputError, match=r"1,000,000,000\.0 GB in .*Shrink it"):
        limits.require_disk(1e18, tmp_path / "a" / "b", "The job", "Shrink it.")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("needed", "room", "message"),
    [
        (3.4e7, 2e6, "about 34.0 MB here, and there are 2.0 MB"),
        (5200, 0, "about 5.2 kB here, and there are 0 bytes"),
        (8.004e9, 8.001e9, "about 8.004 GB here, and there are 8.001 GB"),
    ],
)
def test_a_refusal_never_shows_a_size_as_zero_or_two_as_equal(needed, room, message):
    with pytest.raises(InputError, match=message):
        limits.require_room(needed, room, "here", "The job", "Shrink it.")
