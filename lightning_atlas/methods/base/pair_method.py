"""What all methods share: building from the data's shape, the step, and the checkpoint."""

import inspect
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler, WeightAveraging
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_atlas import distributed, starts
from lightning_atlas.compat import averaging_options, callbacks_of, plain_tensor, trainer_of
from lightning_atlas.contracts import (
    CHECKPOINT_FORMAT,
    CHECKPOINT_KEY,
    AdaptsToData,
    CarriesPreparation,
    HasSamplingRate,
    as_pair,
    inputs_of,
    is_ours,
)
from lightning_atlas.copies import copy_of, forget_training
from lightning_atlas.errors import InputError, require_positive, warn
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.gpu.fast_path import fast_path_of
from lightning_atlas.gpu.step_logging import loss_metrics, send_if_due
from lightning_atlas.gpu.sync_batchnorm import keep_activations
from lightning_atlas.methods.base.checkpoint_record import (
    batch_record,
    history_of,
    read_record,
    receive_with_weights,
    require_same_batch,
    require_same_sizes,
    send_with_weights,
    warn_of_other_jobs_weights,
)
from lightning_atlas.methods.base.class_records import class_path, constructor, describe
from lightning_atlas.methods.base.divergence import LossWatch, require_finite_weights
from lightning_atlas.methods.base.edits import Snapshot, forms_of, has_moved, weight_sums
from lightning_atlas.methods.base.loader_records import history_in_fit, require_same_preparation
from lightning_atlas.methods.base.peeking import peek_input_shape, plain_defaults, training_anchors
from lightning_atlas.methods.base.rate_search import RateSearch, has_finder, scale_rates
from lightning_atlas.methods.base.statistics import (
    Anchors,
    copy_statistics,
    fit_layers,
    require_statistics,
)
from lightning_atlas.methods.base.weight_callbacks import require_safe_average, show_layers
from lightning_atlas.networks.encoders import encoder_for
from lightning_atlas.networks.modes import evaluating
from lightning_atlas.plain_values import constructor_arguments, plain_value, without_numpy
from lightning_atlas.precision import without_tf32
from lightning_atlas.randomness import (
    branch_torch_streams,
    hashed_uniform,
    restore_torch_streams,
    seeded,
    torch_streams,
)

OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], LRScheduler]

_MOST_UNREAD_STEPS = 100
_UNKNOWN_SHAPE = (
    "The model is not built, because no input was found in the first batch. A batch must be "
    "(x1, x2) or ((x1, x2), labels), not a dict: convert it in on_after_batch_transfer. If your "
    "own steps read another form, pass `input_shape`. So must a module that holds this one."
)


class PairMethod(LightningModule, ABC):
    """Learns a representation from positive pairs.

    A subclass defines `build_heads` and `loss_terms`, and ends its constructor with
    `self.build(input_shape)`. Its arguments are stored in checkpoints, so keep them plain values.
    """

    default_input_shape: ClassVar[tuple[int, ...] | None] = None
    """What the default encoder is built for until the data says otherwise."""
    adam_eps: ClassVar[float] = 1e-8
    compares_pairs: ClassVar[bool] = False
    """Whether the loss needs other pairs in the batch, as negatives or for their statistics."""
    lr_scheduler_interval: Literal["step", "epoch"] = "step"

    encoder: nn.Module
    _first_sums: Sequence[float] = ()  # A pickle of 0.1.0 has none.
    _made: Mapping[str, Any] = {}
    """The form in which each part was made."""
    _snapshot: Snapshot | None = None
    _has_statistics = False

    def __init__(
        self,
        encoder: nn.Module | None,
        optimizer: OptimizerFactory | None,
        lr_scheduler: SchedulerFactory | None,
        learning_rate: float,
    ) -> None:
        super().__init__()
        require_positive(learning_rate=learning_rate)
        self.learning_rate = self._optimizer_rate = learning_rate
        self._rate_before_search: float | None = None
        self._rate_search = RateSearch()
        self.input_shape: tuple[int, ...] | None = None
        self._shape_is_fixed = self.is_from_seed = False
        self._first_sums = []
        # One draw decides all initial weights, so the untrained control can be made again later.
        self.init_seed = int(torch.randint(2**31, (), device="cpu"))
        self.data_history: list[dict[str, Any]] | None = []
        """What the weights were trained on. Our DataModules never hold that data out."""
        self._noise_key = torch.tensor([0])
        self._loss_watch = LossWatch()
        self._frozen: list[Tensor] = []
        self._resumed: tuple[int, list[dict[str, Tensor]]] = 0, []

        self._optimizer_factory = _from_checkpoint(optimizer)
        self._scheduler_factory = _from_checkpoint(lr_scheduler)
        self._has_default_encoder = encoder is None
        self._save_arguments()
        self.register_state_dict_post_hook(send_with_weights)
        self.register_load_state_dict_pre_hook(receive_with_weights)
        if encoder is not None:
            self.encoder = constructor(encoder)() if isinstance(encoder, Mapping) else encoder
            self._remember("encoder", self.encoder)

    # What a method defines

    def default_encoder(self, input_shape: tuple[int, ...]) -> nn.Module:
        return encoder_for(input_shape)

    @abstractmethod
    def build_heads(self, encoded: Any) -> None:
        """Make every layer after the encoder, given the encoder's output for an example batch."""

    @abstractmethod
    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        """The named, weighted terms of the loss. Gather what needs the global batch."""

    def forward(self, inputs: Tensor) -> Tensor:
        """The representation, `[batch, features]`."""
        return self.encode(inputs)

    # Building

    def encode(self, inputs: Tensor) -> Any:
        """Run the encoder. uint8 images are scaled to [0, 1] here, on the device."""
        self._get_ready(inputs)
        inputs = plain_tensor(inputs)  # A subclass that carries metadata would reach the heads.
        if inputs.dtype != torch.uint8:
            inputs = inputs.to(self.dtype)
        elif not self.encoder_takes_uint8():
            inputs = inputs.to(self.dtype).div_(255)
        return self.encoder(inputs)

    def _get_ready(self, inputs: Tensor) -> None:
        """A Trainer prepares only the module that it trains, and not one inside it."""
        if self.input_shape is None:
            if self._is_training():
                raise InputError(_UNKNOWN_SHAPE)  # The optimizer would never see the new layers.
            self.build(inputs.shape[1:])
        is_due = not self._has_statistics and self.training and self._is_training()
        if is_due and self.trainer.fit_loop.total_batch_idx >= 0:  # A hook may try it before.
            require_statistics(self)
            self._has_statistics = True

    def encoder_takes_uint8(self) -> bool:
        return False

    def build(self, input_shape: Sequence[int] | None) -> None:
        """Make the encoder and heads for one input's shape. None waits for the data if it must."""
        require_positive(input_shape=min(input_shape or [1]))
        self._follow_edits()
        shape = input_shape or (self.default_input_shape if self._has_default_encoder else None)
        if shape and tuple(shape) != self.input_shape:
            self._resize(tuple(map(int, shape)))  # NumPy's would be pickled with the weights.
        self._shape_is_fixed = input_shape is not None
        if is_ours(type(self)) and trainer_of(self) is None:
            self._snapshot = Snapshot.of(self)

    def _follow_edits(self) -> None:
        """What was changed before the first use must reach the checkpoint, or be refused."""
        if before := self._snapshot:
            before.require_same_arguments(now := Snapshot.of(self), type(self).__name__)
            self._has_default_encoder &= now.encoder == before.encoder
            self._snapshot = None
        if is_ours(type(self)) and "learning_rate" in self.hparams:
            self.learning_rate = self.hparams["learning_rate"]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "learning_rate" and is_ours(type(self)) and name in self.hparams:
            self.hparams[name] = value

    def _resize(self, shape: tuple[int, ...]) -> None:
        """New layers, unless the old ones were loaded, frozen or changed."""
        if not (self.input_shape and self._is_edited()):
            before = dict(self.named_children())
            self._make_layers(shape)
            made = [name for name, part in self.named_children() if part is not before.get(name)]
            self._made = forms_of(self, made)
            return
        twin = copy_of(self)
        twin.input_shape = None
        twin._resize(shape)
        if any(self._made.get(name) != form for name, form in twin._made.items()):
            raise InputError(
                f"The layers were made for inputs of shape {self.hparams['input_shape']}, and then "
                f"loaded, frozen or changed. Inputs of shape {list(shape)} get other layers. Make "
                "the model with `input_shape=`, to say which you mean."
            )
        self.input_shape, self.hparams["input_shape"] = shape, list(shape)

    def _is_edited(self) -> bool:
        return self.has_trained() or forms_of(self, self._made) != self._made

    @plain_defaults()
    def configure_model(self) -> None:
        """Lightning calls this before DDP wraps the model, and before it loads a checkpoint."""
        if trainer_of(self) is None:
            return
        self._follow_edits()
        keep_activations(self.trainer)
        self._rate_search = RateSearch(self.trainer)
        # DDP sends the first process's weights to the others, so they need its seed too.
        self.init_seed = distributed.first_value(self.init_seed)
        shape = peek_input_shape(self.trainer)
        if shape is None:
            return
        self._adapt_encoder(shape, getattr(self.trainer, "datamodule", None))
        if not self._shape_is_fixed:
            self.build(shape)
        elif shape != self.input_shape:
            self.check_fits(shape)
        # Then `untrained_copy` gives the start, and checkpoints need not hold it.
        self.is_from_seed = self._has_default_encoder and self._first_sums == weight_sums(self)
        if self._is_fitting():
            show_layers(self)

    def untrained_copy(self) -> Self:
        """This model before training. An encoder that was passed in gets new random weights."""
        twin = copy_of(self)
        twin._frozen = []
        if not self._has_default_encoder:
            with seeded(self.init_seed):
                if description := describe(self.encoder):
                    twin.encoder = constructor(description)()
                else:
                    forget_training(twin.encoder.cpu(), self.encoder)
        if self.input_shape is not None:
            twin._make_layers(self.input_shape)
        copy_statistics(self, twin)  # They are not learned.
        return twin

    def _adapt_encoder(self, input_shape: tuple[int, ...], data: object = None) -> None:
        if self._has_default_encoder:
            return
        if isinstance(self.encoder, AdaptsToData):
            rate = data.samples_per_second() if isinstance(data, HasSamplingRate) else None
            with seeded(self.init_seed), torch.inference_mode(False):
                self.encoder.adapt(input_shape, rate)
        self._remember("encoder", self.encoder)  # It may have been edited since it was passed in.

    @plain_defaults()
    def _make_layers(self, input_shape: tuple[int, ...]) -> None:
        self._adapt_encoder(input_shape)
        place = torch.device("meta" if self.device.type == "meta" else "cpu")
        with seeded(self.init_seed), torch.inference_mode(False), place:
            if self._has_default_encoder:
                self.encoder = self.default_encoder(input_shape)
            self.build_heads(self._encode_example(input_shape))
            for layer in self.children():
                if layer is not self.encoder or self._has_default_encoder:
                    layer.train(self.training)
            self.to(self.device, self.dtype)
        self.input_shape, self._first_sums = input_shape, weight_sums(self)
        self.hparams["input_shape"] = list(input_shape)

    def _encode_example(self, input_shape: tuple[int, ...]) -> Any:
        example = torch.zeros(2, *input_shape).to(self.device, self.dtype)  # type: ignore[arg-type]
        try:
            with torch.no_grad(), evaluating(self.encoder):
                return self.encoder.to(example)(example)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"The encoder {type(self.encoder).__name__} does not fit inputs of shape "
                f"{list(input_shape)} ({str(error).partition(chr(10))[0]}). "
                "Pass an encoder that does, or leave `encoder` out."
            ) from error

    def check_fits(self, input_shape: tuple[int, ...]) -> None:
        """Refuse inputs that the encoder cannot take, or for which the heads are the wrong size."""

        def sizes(shape: Any) -> list[torch.Size]:
            encoded = self._encode_example(shape)
            return [part.shape for part in ([encoded] if torch.is_tensor(encoded) else encoded)]

        if sizes(input_shape) != sizes(self.input_shape):
            raise self._other_shape(input_shape)

    def _other_shape(self, input_shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"This model was built for inputs of shape {self.hparams['input_shape']}, and the "
            f"data has {list(input_shape)}. Use data of that shape, or a new model."
        )

    # Steps

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return self._step(batch, "train", batch_idx)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        with without_tf32():
            return self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        with without_tf32():
            return self._step(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The representation of a batch of inputs, or of the first item of a tuple."""
        with without_tf32():
            return self(inputs_of(batch))

    def uniform_noise(self, rows: int, columns: int, stream: int = 0) -> Tensor:
        """Draws from (0, 1) that depend on the seed, the step and `stream`, not on the process."""
        key = self._noise_key.to(self.device) + (self.init_seed << 31) + (stream << 28)
        return hashed_uniform(key, rows * columns).view(rows, columns)

    def _require_layers(self) -> None:
        """An optimizer would lack the layers that the first batch makes."""
        if self.input_shape is None and trainer_of(self) is None:
            raise InputError("To train without a Trainer, make the model with `input_shape=`.")

    def _set_noise_step(self, step: int) -> None:
        """In place, since a CUDA graph is recorded again whenever this tensor's address changes."""
        self._require_layers()
        with torch.inference_mode(False):
            self._noise_key = self._noise_key.to(self.device)
        self._noise_key.fill_(step)

    def _step(self, batch: Any, stage: str, batch_idx: int = 0) -> Tensor | None:
        anchor, positive = as_pair(batch)
        if self.compares_pairs and len(anchor) == 1 and distributed.world_size() == 1:
            self._skip_single_pair(stage)
            return None
        step = self.global_step if trainer_of(self) else batch_idx  # Fabric counts no steps.
        self._set_noise_step(step)
        fast_path = fast_path_of(trainer_of(self)) if stage == "train" else None
        if fast_path:
            terms = fast_path.loss_terms(self, anchor, positive)
        else:
            terms = self.loss_terms(anchor, positive)
        values = plain_tensor(torch.stack(list(terms.values())))  # Checkpoints hold it.
        global_values = distributed.mean_across(values)
        metrics = loss_metrics(stage, list(terms), global_values)
        if stage == "train":
            self._loss_watch.latest = step + 1, list(terms), global_values
        if fast_path:
            self.trainer.callback_metrics.update(metrics)
        else:
            options: dict[str, Any] = {"batch_size": len(anchor), "sync_dist": stage != "train"}
            for name, value in metrics.items():
                # The progress bar reads its number at every step, which would stall a GPU.
                self.log(name, value, prog_bar=value.is_cpu and name == f"{stage}/loss", **options)
        return values.sum()

    def _skip_single_pair(self, stage: str) -> None:
        problem = f"{type(self).__name__} compares the pairs in a batch, and a {stage} batch of one"
        if stage == "train" and getattr(self.trainer.train_dataloader, "batch_size", None) == 1:
            raise InputError(f"{problem} has no others. Set batch_size to 2 or more.")
        warn(self, f"{problem} is skipped. If it is the last, give the loader drop_last=True.")

    def on_fit_start(self) -> None:
        """Dropout draws other masks in each process, and goes on where a checkpoint left off."""
        (step, streams), self._resumed = self._resumed, (0, [])
        self._loss_watch = LossWatch()
        if self.learning_rate != self._optimizer_rate:
            # A LearningRateFinder has just set one rate for all groups, behind the schedule's back.
            self._optimizer_rate = self.learning_rate
            self.trainer.strategy.setup_optimizers(self.trainer)
        if len(streams) == distributed.world_size():
            restore_torch_streams(streams[distributed.rank()], self.device)
        elif streams or distributed.rank() > 0:
            branch_torch_streams(self.init_seed, distributed.rank(), step or self.global_step)
        self.fit_statistics(partial(training_anchors, self.trainer))

    def on_train_start(self) -> None:
        """Lightning's Tuner trains before `on_fit_start` is called."""
        self.fit_statistics(partial(training_anchors, self.trainer))
        self._has_statistics = True  # So that a compiled step need not ask.
        if self.data_history is not None:
            self.data_history = history_in_fit(self.data_history, self.trainer)
        for options in averaging_options(self.trainer):
            require_safe_average(self, options)
        for schedule in callbacks_of(self.trainer, GradientAccumulationScheduler):
            schedule.on_train_epoch_start(self.trainer)  # Lightning skips it on resuming mid-epoch.

    def on_train_batch_start(self, *_: Any) -> None:
        starts.remember_start(self, self.trainer)

    def on_train_batch_end(self, *_: Any) -> None:
        trainer, latest = self.trainer, self._loss_watch.latest
        if latest and self._rate_search.is_running(trainer):
            self._loss_watch.latest = None
            self._rate_search.end_batch(trainer, float(latest[2].detach().sum()))
            return
        is_fast = fast_path_of(trainer) is not None
        # Reading the loss makes a GPU wait, so check it only as often as it is logged.
        interval = min(getattr(trainer, "log_every_n_steps", 0) or 10, _MOST_UNREAD_STEPS)
        self._loss_watch.end_batch(interval if is_fast or self.device.type != "cpu" else 1)
        if is_fast and latest:
            send_if_due(trainer, *latest)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The optimizer lacks the weights that were frozen when it was made."""
        if any(weight.requires_grad and weight.grad is not None for weight in self._frozen):
            held = {weight for group in optimizer.param_groups for weight in group["params"]}
            if held.isdisjoint(self._frozen):
                raise InputError(
                    "Weights were unfrozen during the fit, and the optimizer would not train them. "
                    "Unfreeze them with Lightning's BaseFinetuning, or between two fits."
                )
            self._frozen = []

    def on_validation_start(self) -> None:
        self._require_finite()
        if not self._is_fitting():
            require_same_preparation(self.data_history, self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        require_same_preparation(self.data_history, self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        require_same_preparation(self.data_history, self.trainer.predict_dataloaders)

    def on_train_end(self) -> None:
        self._require_finite()

    def _require_finite(self) -> None:
        if self._is_fitting() and not self._rate_search.is_running(self.trainer):
            self._loss_watch.require_finite()
            require_finite_weights(self, self.global_step)

    def _is_fitting(self) -> bool:
        return trainer_of(self) is not None and self.trainer.state.fn == "fit"

    def _is_training(self) -> bool:
        return self._is_fitting() and self.trainer.training and bool(self.trainer.optimizers)

    # Training without a Trainer

    def has_trained(self) -> bool:
        """Whether its weights have moved since its layers were made."""
        return has_moved(self, self._first_sums)

    def copy_for(self, input_shape: Sequence[int], encoder: nn.Module | None, seed: int) -> Self:
        """A copy for inputs of this shape. Layers that it must make anew start from `seed`."""
        (twin := copy_of(self))._follow_edits()
        if encoder is not None:
            twin.encoder, twin._has_default_encoder, twin.input_shape = encoder, False, None
        if twin.input_shape != tuple(input_shape):
            twin.init_seed = seed
            twin.build(input_shape)
        return twin

    def fit_statistics(self, anchors: Anchors) -> None:
        """Fit what needs no gradients. `anchors(n)` gives batches of about n training inputs.

        It is called more than once, and must keep what it has fitted. A Trainer calls it only for
        the module that it trains, so a module that holds this one must call it itself.
        """
        fit_layers(self, anchors)

    def loss_at(self, step: int, anchor: Tensor, positive: Tensor) -> Tensor:
        """The loss of a training step, with no logging."""
        self._set_noise_step(step)
        return torch.stack(list(self.loss_terms(anchor, positive).values())).sum()

    # Optimising

    def make_optimizer(self) -> Optimizer:
        return self._optimizer_for([p for p in self.parameters() if p.requires_grad])

    def _optimizer_for(self, parameters: list[Any]) -> Optimizer:
        if not parameters and self.input_shape is None:
            raise InputError(_UNKNOWN_SHAPE)
        if self._optimizer_factory is None:
            return Adam(parameters, self.learning_rate, eps=self.adam_eps, **self._adam_options())
        groups = [group for group in parameters if isinstance(group, dict) and "lr" in group]
        with_own_rate = {weight for group in groups for weight in group["params"]}
        optimizer = self._optimizer_factory(parameters)
        if self._rate_before_search not in (None, self.learning_rate):  # `lr_find` has set it.
            scale_rates(optimizer, self.learning_rate, with_own_rate)
        return optimizer

    def _adam_options(self) -> dict[str, Any]:
        return {}

    def configure_optimizers(self) -> Any:
        self._require_layers()
        if self._rate_before_search is None and has_finder(trainer_of(self)):
            self._rate_before_search = self.learning_rate
        optimizer, self._optimizer_rate = self.make_optimizer(), self.learning_rate
        self._frozen = [weight for weight in self.parameters() if not weight.requires_grad]
        if self._optimizer_factory is not None:
            self._remember("optimizer", optimizer)
        if type(optimizer) in (Adam, AdamW) and self.device.type in ("cpu", "cuda"):
            for group in optimizer.param_groups:
                if group["fused"] is None and not (group["foreach"] or group["differentiable"]):
                    group["fused"] = True  # The same update, in one pass over memory.
        if self._scheduler_factory is None:
            return optimizer
        scheduler = self._scheduler_factory(optimizer)
        self._remember("lr_scheduler", scheduler)
        schedule: dict[str, Any] = {"scheduler": scheduler, "interval": self.lr_scheduler_interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            # We step it after each validation: Lightning would miss a step on resuming.
            schedule |= {"frequency": sys.maxsize, "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_validation_epoch_end(self) -> None:
        """A scheduler that waits for a plateau sees each validation's loss, on the first loader."""
        if self._is_fitting() and not self.trainer.sanity_checking:
            is_one_of_several = len(self.trainer.num_val_batches) > 1
            name = "val/loss/dataloader_idx_0" if is_one_of_several else "val/loss"
            for config in self.trainer.lr_scheduler_configs:
                if config.reduce_on_plateau and config.frequency == sys.maxsize:
                    config.scheduler.step(self.trainer.callback_metrics[name])  # type: ignore[arg-type]

    # Checkpoints

    def _save_arguments(self) -> None:
        self.save_hyperparameters(ignore=["encoder", "optimizer", "lr_scheduler", "_saved_start"])
        # Drop LightningCLI's additions, so that a checkpoint loads alike however it was made.
        for name in set(self.hparams) - set(inspect.signature(type(self)).parameters):
            del self.hparams[name]
        if is_ours(type(self)):  # A user's constructor may need the type that it was given.
            given = constructor_arguments(self)  # Lightning prefers those of an outer module.
            self.hparams.update({name: plain_value(given[name]) for name in self.hparams})

    def _remember(self, argument: str, value: object) -> None:
        self.hparams.pop(argument, None)
        if description := describe(value):
            self.hparams[argument] = description

    def _given(self) -> dict[str, bool]:
        return {
            "encoder": not self._has_default_encoder,
            "optimizer": self._optimizer_factory is not None,
            "lr_scheduler": self._scheduler_factory is not None,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._require_finite()  # Never replace the last good checkpoint with a diverged one.
        starts.save_start(self, checkpoint)
        record = checkpoint[CHECKPOINT_KEY] = {
            "format": CHECKPOINT_FORMAT,
            "class_path": class_path(self),
            "init_seed": self.init_seed,
            "data_history": self.data_history,
            "interval": self.lr_scheduler_interval,
            "not_stored": [
                n for n, given in self._given().items() if given and n not in self.hparams
            ],
        }
        if self._is_fitting():
            record["batch"] = batch_record(self.trainer, getattr(self.trainer, "datamodule", None))
            record["slurm_job"] = os.environ.get("SLURM_JOB_ID")
            record["random_streams"] = distributed.gather_objects(torch_streams(self.device))
        checkpoint.update(without_numpy(checkpoint))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = read_record(checkpoint, type(self), "The checkpoint")
        self._follow_stored_data(checkpoint)
        require_same_sizes(checkpoint, self, self.input_shape)
        # Before the first step there is no run to continue. The Tuner restores such a checkpoint.
        if self._is_fitting() and checkpoint["global_step"]:
            require_same_batch(record, self.trainer, getattr(self.trainer, "datamodule", None))
            self._resumed = checkpoint["global_step"], record.get("random_streams", [])
        starts.load_start(self, checkpoint)
        self.init_seed, self.data_history = record["init_seed"], history_of(checkpoint)
        if "interval" in record:
            vars(self).setdefault("lr_scheduler_interval", record["interval"])
        warn_of_other_jobs_weights(record, self)
        for argument in record["not_stored"]:
            if not self._given()[argument]:
                message = f"The checkpoint cannot rebuild your own {argument}. Pass `{argument}=`"
                if argument == "encoder":
                    raise InputError(f"{message} again.")
                warn(self, f"{message} again to train on.")
        if self.input_shape is None:
            self.build(checkpoint["hyper_parameters"].get("input_shape"))
        if trainer_of(self) is not None and self.trainer.precision == "64-true":
            self.double()  # Lightning would first round the stored weights to float32.

    def _follow_stored_data(self, checkpoint: dict[str, Any]) -> None:
        """The layers were made before the data had the checkpoint's columns and image size."""
        shape = checkpoint.get("hyper_parameters", {}).get("input_shape")
        data = (trainer := trainer_of(self)) and datamodule_of(trainer)
        is_other = shape and self.input_shape and tuple(shape) != self.input_shape
        if is_other and isinstance(data, CarriesPreparation) and not self._is_edited():
            if self._is_fitting() and callbacks_of(self.trainer, WeightAveraging):
                return  # It has copied the layers already.
            if state := checkpoint.get(type(data).__qualname__):
                data.load_state_dict(state)  # type: ignore[attr-defined]
            self.data_history, self._shape_is_fixed = history_of(checkpoint), False
            self.configure_model()


def _from_checkpoint(factory: Any) -> Any:
    return constructor(factory) if isinstance(factory, Mapping) else factory
