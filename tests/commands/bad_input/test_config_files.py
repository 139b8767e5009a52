"""Config files: finding them, reading them however they were saved, and saying where they err."""

import pytest
import yaml

from lightning_atlas.cli import main
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.command_line import read_options
from lightning_atlas.recipes.config_files import config_text
from lightning_atlas.recipes.finding import find_config, shipped_configs

CLEAN = "# Données\ntrainer:\n  max_steps: 3\n  default_root_dir: 'C:\\runs'\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \t\n").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    ],
    ids=["notepad", "powershell", "no mark", "code page", "cr", "tabs at ends", "no end", "web"],
)
def test_any_way_of_saving_gives_the_same_settings(content, tmp_path):
    (tmp_path / "a.yaml").write_bytes(content)
    assert yaml.safe_load(config_text(tmp_path / "a.yaml")) == yaml.safe_load(CLEAN)


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28))
UNREADABLE = {
    "holds no settings": b"# Nothing\n",
    "not a config": b"PK\3\4\x14\0\x80\1",
    "line 2 .* Indent with spaces": b"trainer:\n\tmax_steps: 3\n",
    "line 3 repeats 'trainer'": b"trainer:\n  max_steps: 3\ntrainer:\n  devices: 1\n",
    "Windows paths in single quotes": b'run_name: "C:\\Users\\me"\n',
    "line 1 is not UTF-8": "run_name: été\n".encode("cp1252"),
    "Quote it": b"run_name: 2024-13-45\n",
    "too many values or levels": b"a: &a [*a]\n",
    "too many values": ALIASES.encode(),
    "too large for a config": b"#" * 1_000_001,
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_config_is_refused_by_name(cause, tmp_path):
    (tmp_path / "a.yaml").write_bytes(UNREADABLE[cause])
    with pytest.raises(InputError, match=rf"a\.yaml.*{cause}"):
        config_text(tmp_path / "a.yaml")


CALLBACK = "trainer:\n  callbacks:\n  - class_path: KernelPCA\n"


@pytest.mark.parametrize(
    ("text", "line", "cure"),
    [
        ("trainer:\n  devices: 1\n  max_step: 3", 3, "Did you mean 'trainer.max_steps'"),
        ("trainer:\n  max_steps: many", 2, "must be a whole number"),
        ("trainer:\n  max_epochs: ${trainer.max_stpes}", 2, "Did you mean 'trainer.max_steps'"),
        ("data:\n  class_path: lightning_atlas.data.MNIST", 2, "`fit --help` lists ours"),
        (CALLBACK + "    init_args:\n      num_component: 3", 5, "KernelPCA.num_components'"),
        (CALLBACK + "    num_components: 3", 3, "under init_args"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_line(text, line, cure, command, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    error = command("fit --config regions_spectral.yaml --config mine.yaml")
    assert error.startswith(f"error: mine.yaml, line {line}: ")
    assert cure in error


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("model:\n  init_args:\n    dilated_targets:", "model.dilated_targets"),
        ("trainer:\n  max_steps:", "trainer.max_steps"),
        (CALLBACK + "    init_args:\n      num_pairs:", "trainer.callbacks.num_pairs"),
    ],
)
def test_a_blank_value_is_refused(text, key, command, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    assert f"{key} has no value" in command("fit --config dim_ua.yaml --config mine.yaml")


def test_a_colon_without_a_space_is_refused(command, tmp_path):
    (tmp_path / "mine.yaml").write_text("trainer:\n  max_steps:3")
    assert "a space after the colon" in command("fit -c regions_spectral.yaml -c mine.yaml")


def test_numbers_are_read_as_people_write_them(tmp_path, capsys):
    (tmp_path / "my rate.yaml").write_text(
        "model:\n  init_args:\n    learning_rate: 1e-3\n    num_charts: '2'\n"
    )
    configs = ["--config", "dim_ua", "--config", str(tmp_path / "my rate.yaml")]
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *configs, "--model.membership_weight=-1e-2", "--print_config"])
    model = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    assert (model["learning_rate"], model["membership_weight"]) == (0.001, -0.01)
    assert model["num_charts"] == 2


def test_a_local_config_wins_over_a_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert find_config("dim_ua.yaml") == shipped_configs()["dim_ua.yaml"]
    assert find_config("paper\\atari") == shipped_configs()["paper/atari.yaml"]
    (tmp_path / "dim_ua.yaml").touch()
    assert find_config("dim_ua.yaml").resolve() == find_config("~/dim_ua.yaml").resolve()
    assert find_config("~/dim_ua.yaml") == tmp_path / "dim_ua.yaml"
    (tmp_path / "mine.yml").touch()
    with pytest.raises(InputError, match=r"Did you mean 'mine\.yml'"):
        find_config("mine.yaml")
    with pytest.raises(InputError, match="There is no file"):
        find_config("x" * 5000)


def test_a_checkpoint_brings_its_runs_config_unless_a_recipe_is_named(tmp_path):
    (tmp_path / "config.yaml").write_text("trainer:\n  max_steps: 3\n")
    flag = f"--ckpt_path={tmp_path / 'checkpoints' / 'last.ckpt'}"

    def configs(*words):
        return [option.config for option in read_options([flag, *words]) if option.config]

    assert configs() == [tmp_path / "config.yaml"]
    assert configs("-c", "ddp.yaml") == [tmp_path / "config.yaml", shipped_configs()["ddp.yaml"]]
    assert configs("--config", "st_dim.yaml") == [shipped_configs()["st_dim.yaml"]]
