from pathlib import Path

import pytest

from lightning_atlas.data.files import find_files
from lightning_atlas.errors import InputError

NAMES = ["a.csv", "b1.txt", "x/a.csv", "x/b2.csv", "x/y/a.csv", "z (1)/c+.csv"]


@pytest.mark.parametrize(
    "pattern",
    ["*", "*.csv", "*/*", "**/*", "**/a.csv", "x/**/*.csv", "*/b?.*", "*/y/*", "z (1)/*+.csv"],
)
def test_a_pattern_finds_what_glob_finds(tmp_path, pattern):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    folder, names = find_files(tmp_path / pattern)
    assert names
    assert {folder / name for name in names} == set(filter(Path.is_file, tmp_path.glob(pattern)))


def test_a_pattern_in_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="no file or folder"):
        find_files(tmp_path / "gone" / "*.csv")
