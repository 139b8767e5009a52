"""NeuralEF on positive pairs."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_atlas.losses.eigenfunctions import neural_ef_terms, normalising_map
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.eigenfunction_method import EigenfunctionMethod


class NeuralEF(EigenfunctionMethod):
    """Learns eigenfunctions in order, by penalising each output's overlap with earlier ones.

    Deng, Shi and Zhu, "NeuralEF" (2022), on the lazy chain ½P + ½I, as in Appendix E.2 of Johnson,
    El Hanchi and Maddison (2023). Its eigenvalues are reported for P itself.

    Calling the module gives the encoder's features, and `kernel_embedding` the eigenfunctions.

    Args:
        encoder: Maps inputs to `[batch, features]`. None picks a small one that suits the data.
        num_eigenfunctions: How many to learn, counting the constant one.
        momentum: The newest batch's weight in the running norms and eigenvalues. The loss does
            not use them.
        learning_rate: The rate of the default optimizer, Adam.
        optimizer: Makes an optimizer from the parameters.
        lr_scheduler: Makes a scheduler from the optimizer. It advances at every step.
        input_shape: The shape of one input. None takes it from the data.
    """

    normaliser = staticmethod(normalising_map)

    def __init__(
        self,
        encoder: nn.Module | None = None,
        num_eigenfunctions: int = 12,
        momentum: float = 0.02,
        learning_rate: float = 1e-2,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        self.set_outputs(num_eigenfunctions, momentum)
        self.build(input_shape)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        return neural_ef_terms(*self.global_outputs(anchor, positive))
