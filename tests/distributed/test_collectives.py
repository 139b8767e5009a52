import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_atlas
from lightning_atlas import distributed
from lightning_atlas.commands.check_ddp.local_processes import on_processes

DTYPES = torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float64


def use_every_collective():
    """All with CPU tensors, which NCCL would reject as they are."""
    rank = distributed.rank()
    rows = torch.full([2, 3], rank + 1.0).T.requires_grad_()
    gathered = distributed.gather(rows)
    ((rank + 1) * gathered.sum()).backward()
    own = list(distributed.share([torch.arange(4), torch.arange(4, 7)]))
    return {
        "gathered": gathered.detach(),
        "gradient": rows.grad,
        "mean": distributed.mean_across(torch.tensor(float(rank))),
        "first": distributed.first_tensor(torch.tensor(rank + 5)),
        "rows": [distributed.gather_rows(torch.cat(own).to(d) if own else None) for d in DTYPES],
        "no_columns": distributed.gather_rows(torch.empty(1, 0)),
        "nothing": distributed.gather_rows(None) is None,
    }


@pytest.mark.parametrize(
    ("count", "accelerator"), [(3, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)]
)
def test_every_collective(count, accelerator):
    expected = {
        "gathered": torch.arange(1.0, count + 1).repeat_interleave(6).view(-1, 2),
        "gradient": torch.full([3, 2], count * (count + 1) / 2),
        "mean": torch.tensor((count - 1) / 2),
        "first": torch.tensor(5),
        "rows": [torch.arange(7).to(dtype) for dtype in DTYPES],
        "no_columns": torch.empty(count, 0),
        "nothing": True,
    }
    for found in on_processes(count, use_every_collective, accelerator=accelerator):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Sent(Exception):
    pass


@pytest.mark.parametrize("name", ["sum_across", "gather", "first_tensor", "gather_rows"])
def test_tensors_go_to_the_backends_device(monkeypatch, name):
    """The meta device stands in for the GPU that NCCL needs."""

    def send(*arguments):
        tensors = [*arguments[0], arguments[1]] if isinstance(arguments[0], list) else arguments[:1]
        raise Sent({tensor.device.type for tensor in tensors})

    for collective in ("all_reduce", "all_gather", "broadcast"):
        monkeypatch.setattr(dist, collective, send)
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    assert distributed._collective_device(torch.ones(2)).type == "cuda"
    monkeypatch.setattr(distributed, "_is_distributed", lambda: True)
    monkeypatch.setattr(distributed, "gather_objects", lambda value: [value])
    monkeypatch.setattr(distributed, "_collective_device", lambda _: torch.device("meta"))
    with pytest.raises(Sent, match=r"^\{'meta'\}$"):
        getattr(distributed, name)(torch.ones(2))


def test_one_file_calls_torchs_collectives():
    root = Path(lightning_atlas.__file__).parent
    pattern = re.compile(r"torch\.distributed|from torch import .*distributed|\.all_gather\(")
    users = [path.name for path in root.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert users == ["distributed.py"]
