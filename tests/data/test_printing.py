import pytest

from lightning_atlas import data


@pytest.mark.parametrize("name", data.__all__)
def test_a_datamodule_prints_its_settings_without_loading_anything(name, tmp_path):
    kind = getattr(data, name)
    folders = {"path", "data_dir"} & set(kind.__init__.__annotations__)
    text = str(kind(batch_size=12, **dict.fromkeys(folders, tmp_path)))
    assert text.startswith(f"{name}(")
    assert "batch_size=12" in text
    assert not list(tmp_path.iterdir())
