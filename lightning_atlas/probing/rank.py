"""How many directions a representation uses."""

import torch
from torch import Tensor


def effective_rank(features: Tensor, computed_in: torch.dtype = torch.float32) -> float:
    """`exp(−Σ p log p)`, where `p = σ / Σ σ` over the singular values (Roy and Vetterli, 2007).

    `features [samples, width]` are not centred, so a constant output has rank 1. All zeros give 0.
    """
    features = features.double()
    gram = features.T @ features if len(features) > features.shape[1] else features @ features.T
    squares = torch.linalg.eigvalsh(gram)
    # Rounding to float32 cannot make a larger singular value than this.
    noise = torch.finfo(torch.float32).eps
    # That bound would be too coarse in half precision, whose errors spread over all directions.
    noise = max(noise, torch.finfo(computed_in).eps * sum(n**-0.5 for n in features.shape) / 2)
    values = squares[squares > noise**2 * gram.trace()].sqrt()
    return float(torch.special.entr(values / values.sum()).sum().exp()) if len(values) else 0.0
