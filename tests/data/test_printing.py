import io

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


def test_a_column_name_that_the_output_cannot_encode_ends_no_run(tmp_path, monkeypatch):
    rows = "".join(f"{row * 7 % 11},{row * 5 % 13}\n" for row in range(2000))
    (tmp_path / "ions.csv").write_text("K⁺,Na⁺\n" + rows, encoding="utf-8")
    monkeypatch.setattr("sys.stdout", redirected := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    data.SequenceDataModule(tmp_path / "ions.csv").setup("fit")
    redirected.seek(0)
    assert "K\\u207a" in redirected.read()
