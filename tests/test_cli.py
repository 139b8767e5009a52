import gc
import io
import subprocess
import sys

import pytest

from lightning_atlas import __version__
from lightning_atlas.cli import main
from lightning_atlas.commands import train as trainer_cli
from lightning_atlas.errors import InputError, StorageError
from lightning_atlas.recipes.finding import shipped_configs


def test_help_lists_recipes_and_overlays_apart_without_loading_torch():
    code = "import sys; from lightning_atlas.cli import main; main(['--help'])"
    code += "; assert 'torch' not in sys.modules"
    text = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    recipes, overlays = (set(part.split()) for part in text.stdout.split("overlays,"))
    assert {"fit", "predict", "sweep", "dim_ua.yaml", "sequence.yaml"} <= recipes
    assert {"paper/atari.yaml", "ddp.yaml"} <= overlays
    assert "dim_ua.yaml" not in overlays
    assert set(shipped_configs()) <= recipes | overlays
    assert "sweeps/" not in text.stdout


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("fit --help", ["--trainer.max_steps", "--run_name", "--ckpt_path", "methods.DIMUA"]),
        ("predict --help", ["--output"]),
        ("fit --model.help DIMUA", ["num_charts", "The number of charts."]),
        ("fit --config dim_ua.yaml --data.help AtariARIDataModule", ["pretrain_steps"]),
        ("fit --trainer.callbacks.help KernelPCA", ["num_landmarks"]),
    ],
)
def test_a_command_and_a_class_have_help(words, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words.split())
    text = " ".join(capsys.readouterr().out.split())
    assert [part for part in expected if part not in text] == []


def test_the_collector_skips_the_libraries_objects_but_not_a_calling_programs(tmp_path):
    code = f"import gc; from lightning_atlas.cli import main; main(['report', {str(tmp_path)!r}])"
    code += "; assert gc.isenabled() and gc.get_freeze_count() > 0"
    subprocess.run([sys.executable, "-c", code], check=True)

    young = []
    main(["report", str(tmp_path)])
    assert any(found is young for found in gc.get_objects())


def test_the_version_and_a_wrong_command(capsys):
    assert main(["--version"]) == 0
    assert __version__ in capsys.readouterr().out
    for wrong, cure in [("predcit", "Did you mean 'predict'"), ("--config", "use `fit`")]:
        assert main([wrong]) == 2
        assert cure in capsys.readouterr().err


def fail_with(error, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(trainer_cli, "main", fail)
    return main(["fit"])


def test_each_kind_of_failure_has_its_status(monkeypatch, capsys):
    assert fail_with(InputError("one\ntwo\n  three"), monkeypatch) == 2
    assert capsys.readouterr() == ("", "error: one\ntwo three\n")
    assert fail_with(StorageError("full"), monkeypatch) == 1
    assert fail_with(MemoryError(), monkeypatch) == 1
    assert "out of memory" in capsys.readouterr().err
    assert fail_with(BrokenPipeError(), monkeypatch) == 1
    assert "pipe was closed" in capsys.readouterr().err
    assert fail_with(KeyboardInterrupt(), monkeypatch) == 130
    assert fail_with(PermissionError(13, "Permission denied", "data"), monkeypatch) == 2
    assert capsys.readouterr().err == "error: Cannot open data: Permission denied.\n"


def test_a_bug_keeps_its_traceback_and_so_does_any_error_on_request(monkeypatch):
    with pytest.raises(ValueError, match="a bug"):
        fail_with(ValueError("a bug"), monkeypatch)
    monkeypatch.setenv("LIGHTNING_ATLAS_TRACEBACK", "1")
    with pytest.raises(InputError):
        fail_with(InputError(), monkeypatch)


def test_output_that_is_redirected_in_another_code_page_never_ends_a_run(monkeypatch):
    redirected = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr("sys.stdout", redirected)
    monkeypatch.setattr("lightning_atlas.commands.report.main", lambda _: print("K⁺ ± é"))
    assert main(["report"]) == 0
    redirected.seek(0)
    assert redirected.read() == "K\\u207a ± é\n"
