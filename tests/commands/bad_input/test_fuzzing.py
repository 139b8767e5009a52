import pytest

from tests.commands.bad_input.fuzzing import readers, trial

READERS = readers()
ONCE_FAULTY = 208, 360, 723, 2038


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused_by_name(name, tmp_path):
    reader, path = READERS[name], tmp_path / name
    path.write_bytes(reader.sample)
    reader.read(path)
    were_read = [trial(reader, path, seed) for seed in (*range(60), *ONCE_FAULTY)]
    assert not all(were_read)
