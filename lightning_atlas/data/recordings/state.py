"""What a checkpoint keeps about the recordings, so that new ones are prepared in the same way."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from lightning_atlas.data.recordings.collection import Scaling
from lightning_atlas.storage import check_format

STATE_FORMAT = 2


class Trained(NamedTuple):
    scaling: Scaling
    window: int
    """In rows."""
    sampling_rate: float | None
    recording_columns: list[str] | None
    """None recognises the usual names."""

    def state_dict(self) -> dict[str, Any]:
        # A release that reads only format 1 can use the state, unless it would scale wrongly.
        state = self._asdict()
        del state["scaling"]
        return {"format": 2 if self.scaling.is_by_recording else 1} | self.scaling._asdict() | state

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Self:
        check_format(state.get("format"), STATE_FORMAT, "The checkpoint's scaling")
        scaling = Scaling(**{name: state[name] for name in Scaling._fields if name in state})
        # A state without `recording_columns` is from a release that cut no table.
        columns = state.get("recording_columns", [])
        return cls(scaling, state["window"], state.get("sampling_rate"), columns)
