"""Which settings make an experiment, and which say only where it runs and how it is logged."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

GAME, SEED = "data.game", "seed_everything"
_INCIDENTAL = re.compile(
    r"(seed|seed_everything|run_name|ckpt_path|verbose|checkpoint_every_n_steps"
    r"|data\.(seed|data_dir|num_workers)"
    # The number of processes does matter, and is read from the summary.
    r"|trainer\.(accelerator|devices|num_nodes|strategy|default_root_dir|logger|log_every_n_steps"
    r"|profiler|num_sanity_val_steps|enable_\w+"
    r"|callbacks\.\w*(Checkpoint|ProgressBar|ModelSummary|RateMonitor|StatsMonitor)(_\d+)?)"
    r")(\..*)?"
)
ADDED_SETTINGS: dict[str, Any] = {"model.specialise": False}
"""Settings that the first release lacked, each with the value that runs without it had."""
_CLASS_KEYS = {"class_path", "init_args", "dict_kwargs"}


def plain_key(flag: str) -> str:
    """`data.game` for `--data.game` and for `--data.init_args.game`."""
    return ".".join(part for part in flag.lstrip("-").split(".") if part not in ("", "init_args"))


def is_incidental(key: str) -> bool:
    """Whether runs that differ only in this setting are repeats of one experiment."""
    return bool(_INCIDENTAL.fullmatch(key.replace("+", "")))


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a config, by dotted key. A callback goes by its class, not by its position."""
    if key == "trainer.callbacks+" and not isinstance(value, list):
        value = [value]
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from flattened(inner, key if name in _CLASS_KEYS else plain_key(f"{key}.{name}"))
    elif key.rstrip("+") == "trainer.callbacks" and isinstance(value, list) and value:
        names = [_class_name(callback) for callback in value]
        for index, (name, callback) in enumerate(zip(names, value, strict=True)):
            place = f"_{earlier + 1}" if (earlier := names[:index].count(name)) else ""
            yield from flattened(callback, f"trainer.callbacks.{name}{place}")
    else:
        yield key, value


def as_word(value: Any) -> str:
    """A value as it would be typed after a flag."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _class_name(callback: Any) -> str:
    path = callback.get("class_path") if isinstance(callback, Mapping) else callback
    return str(path).rpartition(".")[2]
