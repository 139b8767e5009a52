"""Reading a run's record from `summary.json` or a checkpoint, and writing the former."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lightning_atlas.errors import InputError
from lightning_atlas.runs import migrations
from lightning_atlas.runs.provenance import Stage, Training
from lightning_atlas.runs.record import RECORD_FORMAT, RUN_KEY, SUMMARY_NAME, Budget, RunRecord
from lightning_atlas.storage import check_format, save_text

_RECORD = TypeAdapter(RunRecord)


def save_record(record: RunRecord, folder: Path) -> None:
    """Write `summary.json`, which marks the run as finished."""
    save_text(json.dumps(record.stored(), indent=1) + "\n", folder / SUMMARY_NAME)


def load_record(folder: Path) -> RunRecord:
    """The record of a finished run, whichever release wrote it."""
    path = folder / SUMMARY_NAME
    if not path.is_file():
        raise InputError(f"{folder} is not a finished run: it has no {SUMMARY_NAME}.")
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored.get("format"), RECORD_FORMAT, path)
        is_old = stored["format"] == 1
        return _RECORD.validate_python(migrations.of_summary(stored, folder) if is_old else stored)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cure = "Run `lightning-atlas test` on its checkpoint to score again."
        raise InputError(f"{path} is damaged. {cure}") from error


def record_in(checkpoint: Mapping[str, Any], path: Path) -> RunRecord:
    """The record of a checkpoint's run, as it stood at that step."""
    steps, stored = checkpoint.get("global_step"), checkpoint.get(RUN_KEY)
    if not stored:
        return RunRecord(training=Training(stages=[Stage(until_step=steps)]), budget=Budget(steps))
    check_format(stored.get("format"), RECORD_FORMAT, path)
    is_old = stored["format"] == 1
    record = _RECORD.validate_python(migrations.of_checkpoint(checkpoint) if is_old else stored)
    record.budget.steps = steps and steps - record.training.first_step
    record.training.is_final |= migrations.run_ended_at(path, steps)
    return record
