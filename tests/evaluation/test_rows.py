import pytest
import torch

from lightning_atlas.evaluation.rows import Rows


@pytest.mark.parametrize("shape", [(), (3,)])
def test_rows_are_the_concatenation(shape):
    rows, batches = Rows(), [torch.randint(9, (size, *shape)) for size in (2, 1, 0, 7, 1, 30)]
    batches[4] = batches[4] + 0.5
    assert rows.joined() is None
    for count, batch in enumerate(batches, 1):
        rows.add(batch)
        torch.testing.assert_close(rows.joined(), torch.cat(batches[:count]), rtol=0, atol=0)
    with pytest.raises(RuntimeError):
        rows.add(torch.zeros(2, 1))
