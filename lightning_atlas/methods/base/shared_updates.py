"""Whether parameters with equal gradients are sure to get equal updates."""

from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import optim

from lightning_atlas import compat
from lightning_atlas.methods.base.pair_method import PairMethod

_ELEMENTWISE_OPTIMIZERS = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.SGD,
)
_HOOKS_THAT_DECIDE_UPDATES = (
    "configure_gradient_clipping",
    "configure_optimizers",
    "loss_terms",
    "on_after_backward",
    "on_before_optimizer_step",
    "optimizer_step",
    "summarise",
    "training_step",
)


def updates_follow_gradients_alone(method: PairMethod, stock: type[PairMethod]) -> bool:
    """True if each weight's update depends on its own gradients and on nothing else.

    Anything unknown counts against it, such as a hook that differs from that of `stock`.
    """
    for name in _HOOKS_THAT_DECIDE_UPDATES:
        hook = compat.before_compiling(getattr(method, name))  # Compiling changes no update.
        if getattr(hook, "__func__", None) is not getattr(stock, name):
            return False
    trainer = method.trainer
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != GradClipAlgorithmType.VALUE:
        return False
    optimizer = method.make_optimizer()
    groups = optimizer.param_groups
    # With several groups, the user picked parameters by name or shape, which sharing changes.
    is_elementwise = type(optimizer) in _ELEMENTWISE_OPTIMIZERS and len(groups) == 1
    return is_elementwise and not groups[0]["weight_decay"]
