"""How many images a pretrained model encodes in a second of CPU time, on one thread."""

import argparse
from time import process_time

import torch

from lightning_atlas.commands.process import set_up_process
from lightning_atlas.methods import Pretrained


@torch.no_grad()
def images_per_second(model: Pretrained, count: int, in_bf16: bool) -> float:
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
        model(images[:16])
        start = process_time()
        model(images)
    return count / (process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--sizes", type=int, nargs="+", default=[224, 168, 112])
    parser.add_argument("--images", type=int, default=32)
    options = parser.parse_args()
    set_up_process()
    torch.set_num_threads(1)
    print("| Model | `image_size` | float32 | `bf16-mixed` |\n|---|---|---|---|")
    for name in options.names:
        for size in options.sizes:
            model = Pretrained(name, size)
            plain, mixed = (
                images_per_second(model, options.images, bf16) for bf16 in (False, True)
            )
            print(f"| `{name}` | {size} | {plain:.0f} | {mixed:.0f} |", flush=True)


if __name__ == "__main__":
    main()
