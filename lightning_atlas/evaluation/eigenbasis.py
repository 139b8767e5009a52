"""Recovered eigenfunctions as a module, and their file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from lightning_atlas.contracts import HasKernel, as_pair
from lightning_atlas.copies import copy_of
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.evaluation.digests import has_weights, weight_norms
from lightning_atlas.evaluation.readers import READERS
from lightning_atlas.precision import float64_device
from lightning_atlas.spectral.adaptation import Align, adapted
from lightning_atlas.spectral.comparison import alignment
from lightning_atlas.spectral.spectrum import Kernel, Spectrum
from lightning_atlas.storage import check_format, load_tensors, save_tensors

Features = Literal["representation", "kernel_embedding"]

BASIS_FORMAT = 1
_ROWS = 4096


class Eigenbasis(nn.Module):
    """Maps a model's inputs to the eigenfunctions f_i, `[batch, components]`, the constant first.

    Get one from `KernelPCA.basis_of`, or from a run's folder with `Eigenbasis.load`. Under CCA,
    the f_i are the anchor's singular functions.
    """

    def __init__(self, model: nn.Module, spectrum: Spectrum, features: Features) -> None:
        super().__init__()
        self.model: Any = model
        self.spectrum = spectrum  # Not buffers, so that casting the model leaves it in float64.
        self.features = features

    @property
    def eigenvalues(self) -> Tensor:
        """`[components]`, in float64. Singular values under CCA."""
        return self.spectrum.eigenvalues

    def forward(self, inputs: Tensor) -> Tensor:
        """`[batch, components]`: each f_i, with unit norm under p(a)."""
        return self._evaluate(self.spectrum, inputs)

    def principal_components(self, inputs: Tensor) -> Tensor:
        """`[batch, components]`: h_i = √λ_i f_i, so that h(a₁) · h(a₂) approximates K⁺.

        A component whose eigenvalue is negative has no h_i, and gets 0.
        """
        functions = self(inputs)
        return functions * self.eigenvalues.clamp(min=0).sqrt().to(functions.dtype).to(functions)

    def positive_functions(self, inputs: Tensor) -> Tensor:
        """`[batch, components]`: the positive's singular functions g_i. Without CCA, the f_i."""
        return self._evaluate(self.spectrum.of_positive(), inputs)

    @torch.no_grad()
    def alignment(
        self, other: "Eigenbasis", batches: Iterable[Tensor], top: int | None = None
    ) -> float:
        """How far two bases agree on the span of their first `top` functions, from 0 to 1.

        Args:
            other: Another basis, such as that of another training seed.
            batches: Batches of held-out inputs, on the models' device.
            top: How many functions to compare, the constant included. None is all that both have.
        """
        most = min(len(self.eigenvalues), len(other.eigenvalues))
        if top is not None and not 1 <= top <= most:
            raise InputError(f"top must be from 1 to {most}, the size of the bases, not {top}.")
        values = [torch.stack([b(x)[:, : top or most] for b in (self, other)]) for x in batches]
        if not values:
            raise InputError("batches is empty. Give at least one batch of inputs.")
        return alignment(*torch.cat(values, dim=1).cpu())

    @torch.no_grad()
    def adapt(self, pairs: Iterable[Any], align: Align = "rotation") -> Self:
        """A basis of new data, mixed to match this one, so that a probe of this one still applies.

        It spans the best functions for the new pairs. Its `eigenvalues` are their correlations
        within those pairs, which need not descend. The pairs' features are held in memory.

        Args:
            pairs: Batches of unlabelled `(anchor, positive)` inputs, on the model's device.
            align: "rotation" gives the functions mean 0 and variance 1 on the new data, which
                undoes a change of sensor. "regression" keeps their present means and scales there,
                which is right if only the frequencies of the inputs or classes have changed.
        """
        require_choice("align", align, get_args(Align))
        features = [torch.stack([self.encode(view) for view in as_pair(b)]) for b in pairs]
        if not features:
            raise InputError("pairs is empty. Give batches of (anchor, positive).")
        device = features[0].device
        anchor, positive = torch.cat(features, dim=1).to(float64_device(device))
        kernel = None if self.spectrum.landmarks is None else kernel_of(self.model, device)
        spectrum = adapted(self.spectrum, anchor, positive, kernel, align)
        return type(self)(self.model, spectrum, self.features)

    def save(self, path: str | Path) -> None:
        """Write the basis without the model, whose weights are in its checkpoint."""
        content = basis_content(self.spectrum, self.features) | weight_norms(self.model)
        save_tensors(content, Path(path))

    @classmethod
    def load(cls, path: str | Path, model: nn.Module) -> Self:
        """Read a run's `eigenbasis.pt` beside its model, and put both in evaluation mode."""
        content = load_tensors(path)
        check_format(content.get("format"), BASIS_FORMAT, path)
        try:
            basis = cls(model, spectrum_in(content), content["features"])
            norms = content["parameter_norms"], content.get("buffer_norms")
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} holds no eigenbasis. Use a run's eigenbasis.pt.") from error
        if basis.features == "kernel_embedding" and not isinstance(model, HasKernel):
            raise InputError(
                f"{path} is made of a learned kernel, and {type(model).__name__} has none. "
                "Load it beside the model of the same run."
            )
        if not has_weights(model, *norms):
            raise InputError(
                f"{path} was fitted to other weights or running statistics than this model's. Load "
                "the checkpoint that its run last measured, and don't cast it or call it in "
                "training mode first. For a basis of these weights, run `test` on them, and open "
                "the folder of that test with `load_run`."
            )
        return basis.eval()

    def encode(self, inputs: Tensor) -> Tensor:
        """`[batch, width]`: the model's features that the functions are made of."""
        spectrum, features = self.spectrum, READERS[self.features](self.model)(inputs)
        width = len(spectrum.weights) if spectrum.landmarks is None else spectrum.landmarks.shape[1]
        if features.shape[1:] != (width,):
            raise InputError(
                f"This basis reads {width} features, and the model gives "
                f"{list(features.shape[1:])}. Use the model that it was fitted to."
            )
        return features

    def _evaluate(self, spectrum: Spectrum, inputs: Tensor) -> Tensor:
        features = self.encode(inputs)
        values = function_values(spectrum, features, self.model, features.device)
        return values.to(torch.promote_types(features.dtype, torch.float32)).to(features.device)


def function_values(
    spectrum: Spectrum, features: Tensor, model: Any, device: torch.device
) -> Tensor:
    """`[rows, components]` in float64, where the `features` are. The model is on `device`."""
    kernel = None if spectrum.landmarks is None else kernel_of(model, device)
    chunks = (rows.to(float64_device(device)) for rows in features.split(_ROWS))
    values = [spectrum.functions(rows, kernel) for rows in chunks]
    return torch.cat(values).to(float64_device(features.device))


def kernel_of(model: Any, device: torch.device) -> Kernel:
    """The kernel of a model that is on `device`, for embeddings in float64."""
    return (model if float64_device(device) == device else copy_of(model).cpu()).kernel


def basis_content(spectrum: Spectrum, features: str) -> dict[str, Any]:
    """A basis as tensors and plain values, as its file holds it."""
    fields = {name: value for name, value in vars(spectrum).items() if name != "choice"}
    optional = {"choice": spectrum.choice}  # Older files lack it, and their readers pass it over.
    return {"format": BASIS_FORMAT, "features": features, "spectrum": fields} | optional


def spectrum_in(content: dict[str, Any]) -> Spectrum:
    return Spectrum(**content["spectrum"], choice=content.get("choice"))


def basis_file(name: str) -> str:
    """The name of the file in which `KernelPCA(name=name)` saves its basis."""
    return "eigenbasis.pt" if name == "spectrum" else f"{name}_eigenbasis.pt"
