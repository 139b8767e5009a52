"""Which settings define an experiment, and which only say where it runs or how it is logged."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from lightning_atlas.recipes.walker import Setting, walk

GAME, SEED = "data.game", "seed_everything"
NAMING_KEYS = (GAME, "data.path", "data.k")
"""The settings that make up the name of the data."""
# The number of processes does matter, and is read from the run's record.
_INCIDENTAL = """
    seed seed_everything run_name ckpt_path verbose checkpoint_every_* figure_format
    data.seed data.data_dir data.num_workers
    trainer.accelerator trainer.devices trainer.num_nodes trainer.strategy trainer.default_root_dir
    trainer.logger trainer.log_every_n_steps trainer.profiler trainer.num_sanity_val_steps
    trainer.enable_*
"""
_INCIDENTAL_CALLBACKS = ("Checkpoint", "ProgressBar", "ModelSummary", "RateMonitor", "StatsMonitor")
_CLASS_KEYS = {"class_path", "init_args", "dict_kwargs"}


def plain_key(flag: str) -> str:
    """`data.game` for `--data.game` and for `--data.init_args.game`."""
    return ".".join(part for part in flag.lstrip("-").split(".") if part not in ("", "init_args"))


def is_incidental(key: str) -> bool:
    """Whether runs that differ only in this setting are repeats of one experiment."""
    key = key.replace("+", "")
    if key.startswith("trainer.callbacks."):
        return key.split(".")[2].rstrip("_0123456789").endswith(_INCIDENTAL_CALLBACKS)
    return any(fnmatchcase(f"{key}.", f"{pattern}.*") for pattern in _INCIDENTAL.split())


def comparable_settings(config: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by dotted key. A list is one value, but callbacks are keyed by their class.

    The names of sweep runs hash these pairs, so any change here makes finished runs start again.
    """
    for setting in walk(config, _is_one_value, (key,)):
        if _is_one_value(setting):
            name = _flat_key(setting)
            values = setting.value if isinstance(setting.value, list) else [setting.value]
            is_callbacks = name == "trainer.callbacks" and isinstance(setting.value, list)
            if values and (is_callbacks or name == "trainer.callbacks+"):
                yield from _callback_settings(values)
            else:
                yield name, setting.value


def as_word(value: Any) -> str:
    """A value as it would be typed after a flag."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _flat_key(setting: Setting) -> str:
    return plain_key(".".join(str(name) for name in setting.path if name not in _CLASS_KEYS))


def _is_one_value(setting: Setting) -> bool:
    return not isinstance(setting.value, Mapping) or _flat_key(setting) == "trainer.callbacks+"


def _callback_settings(callbacks: list[Any]) -> Iterator[tuple[str, Any]]:
    counts: Counter[str] = Counter()
    for callback in callbacks:
        path = callback.get("class_path") if isinstance(callback, Mapping) else callback
        name = str(path).rpartition(".")[2]
        counts[name] += 1
        suffix = f"_{counts[name]}" if counts[name] > 1 else ""
        yield from comparable_settings(callback, f"trainer.callbacks.{name}{suffix}")
