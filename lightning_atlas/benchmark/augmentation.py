"""SimCLR's augmentation on a whole batch, against torchvision's pipeline on one image at a time."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_atlas.benchmark.timing import Row, median_seconds
from lightning_atlas.data.images.augmentation import Augmentation, augment
from lightning_atlas.randomness import seeded

NUM_VIEWS = 512
SIDE = 32


def run(device: torch.device) -> list[Row]:
    """Both start from uint8 images on the host, and end with a uint8 batch on `device`."""
    from torchvision.transforms import v2

    rng = np.random.default_rng(0)
    arrays = rng.integers(256, size=(NUM_VIEWS, SIDE, SIDE, 3), dtype=np.uint8)
    images = torch.from_numpy(arrays).permute(0, 3, 1, 2).contiguous()
    pipeline = v2.Compose(
        [
            v2.RandomResizedCrop(SIDE),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(p=0.2),
            v2.PILToTensor(),
        ]
    )

    def batched() -> Tensor:
        return augment(images.to(device), Augmentation().draw(rng, NUM_VIEWS, SIDE), SIDE)

    def per_image() -> Tensor:
        return torch.stack([pipeline(Image.fromarray(array)) for array in arrays]).to(device)

    # torchvision's pipeline uses one core, and gets more through DataLoader workers. One thread on
    # each side compares like with like.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with seeded(0):
            ours, plain = (median_seconds(job, device, repeats=5) for job in (batched, per_image))
    finally:
        torch.set_num_threads(threads)
    job = f"Augment {NUM_VIEWS} views of {SIDE}×{SIDE}"
    return [Row(job, ours, plain, "against torchvision on PIL images; one CPU thread each")]
