"""Finding the config files that a command line names."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from lightning_atlas.errors import InputError, nearest
from lightning_atlas.recipes.config_files import read_config
from lightning_atlas.recipes.walker import walk


def shipped_folder() -> Path:
    return Path(str(files("lightning_atlas.configs").joinpath("dim_ua.yaml"))).parent


def shipped_configs() -> dict[str, Path]:
    """The configs in the package, by the name that users type."""
    root = shipped_folder()
    paths = sorted(root.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    configs = {path.relative_to(root).as_posix(): path for path in paths}
    return {name: path for name, path in configs.items() if not name.startswith("sweeps/")}


def is_recipe(path: Path) -> bool:
    """Whether a config names a model. Otherwise it is an overlay."""
    return any(setting.key == "model.class_path" for setting in walk(read_config(path)))


def find_config(name: str, shipped: dict[str, Path] | None = None) -> Path:
    """The local file of that name, or else the shipped one. `shipped` replaces the recipes."""
    local, shipped = expand_home("The config", name), shipped or shipped_configs()
    nearby: list[str] = []
    with suppress(OSError):  # Such as a name that is too long.
        if local.is_file():
            return local
        nearby = [str(path) for path in (*local.parent.glob("*.y*ml"), *local.glob("config.yaml"))]
    if found := shipped.get(name.replace("\\", "/").removesuffix(".yaml") + ".yaml"):
        return found
    cure = nearest(str(local), [*nearby, *shipped]) or "--help lists the shipped ones."
    raise InputError(f"There is no file {name!r}, here or shipped. {cure}")


def expand_home(argument: str, path: str | Path) -> Path:
    """Expand `~`, which a shell does not do after `=` or inside a config."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise InputError(
            f"{argument} is '{path}', which is nobody's home. Start it with ~/."
        ) from None
