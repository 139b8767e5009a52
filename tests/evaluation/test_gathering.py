import io
import sys
import time

import pytest
import torch

from lightning_atlas.evaluation import gathering


@pytest.mark.parametrize(("is_terminal", "seconds"), [(True, 0.01), (False, 0.01), (True, 1000)])
def test_only_slow_measuring_in_a_terminal_shows_a_bar(monkeypatch, is_terminal, seconds):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(gathering, "_QUIET_SECONDS", seconds)
    (rows,) = gathering.gathered(
        torch.arange(4).split(2), lambda batch: time.sleep(0.11) or [batch]
    )
    assert rows.tolist() == [0, 1, 2, 3]
    assert ("1/2" in stream.getvalue()) == (is_terminal and seconds < 1)
