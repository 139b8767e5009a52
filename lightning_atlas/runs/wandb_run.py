"""One W&B run for each run of the command line, through Lightning's own WandbLogger."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from tqdm import tqdm

from lightning_atlas import compat
from lightning_atlas.errors import AtlasError
from lightning_atlas.runs import wandb_account
from lightning_atlas.storage import load_tensors

CHECKPOINT_KEY = "wandb"


class WandbRun(Callback):
    """Decides how the logger's run starts, keeps its identity in checkpoints, and completes it.

    The logger still starts the run itself, on the first process only.
    """

    def __init__(
        self, logger: WandbLogger, config: dict[str, Any], folder: Path, resumed: str | None
    ) -> None:
        self.logger, self.folder = logger, folder
        self._identity: dict[str, str] = {}
        # LightningCLI has passed None for every argument, in place of the logger's own defaults.
        init_options, is_offline = compat.wandb_options(logger), compat.wandb_is_offline(logger)
        given = {name: value for name, value in init_options.items() if value is not None}
        options: dict[str, Any] = {
            "resume": "allow",
            "allow_val_change": True,  # A resumed run may have a longer budget.
            "settings": {"quiet": True},  # The closing table has the scores.
        } | given
        options["config"] = config | given.get("config", {})
        if given.get("dir", ".") == ".":
            options["dir"] = os.environ.get("WANDB_DIR", str(folder))
        if "WANDB_NAME" not in os.environ:
            options.setdefault("name", folder.name)
        if resumed is not None and "id" not in given and "WANDB_RUN_ID" not in os.environ:
            earlier = load_tensors(resumed, mmap=True).get(CHECKPOINT_KEY, {})
            options |= {key: value for key, value in earlier.items() if key not in given}

        chose_offline = is_offline or options.get("mode") in ("offline", "disabled")
        wants_server = not (chose_offline or wandb_account.is_switched_off())
        self._lacks_login = wants_server and not wandb_account.is_logged_in()
        if self._lacks_login or is_offline:
            options["mode"] = "offline"
        init_options.clear()
        init_options.update(options)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not trainer.is_global_zero or self._identity:
            return
        run = self.logger.experiment
        if run.disabled:
            return
        identity = {"id": run.id, "name": run.name, "project": run.project, "entity": run.entity}
        self._identity = {name: value for name, value in identity.items() if value}
        if self._lacks_login:
            print("You are not logged in to W&B, so this run is kept offline.", file=sys.stderr)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The Trainer logs no hyperparameters, since W&B would list them a second time."""
        for other in trainer.loggers:
            if other is not self.logger:
                other.log_hyperparams(dict(pl_module.hparams))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # As callback state, this would make Lightning warn when the checkpoint loads without W&B.
        checkpoint[CHECKPOINT_KEY] = self._identity

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        from wandb.errors import Error

        if compat.wandb_has_started(self.logger):
            self._close(exit_code=1)
        elif isinstance(exception, Error):
            reason = str(exception).strip().partition("\n")[0]
            raise AtlasError(
                f"W&B could not start a run: {reason}\n"
                "Run `wandb login --relogin`, or set WANDB_MODE=offline and sync later."
            ) from exception

    def finish(self, trainer: Trainer) -> None:
        """Upload the weights if the logger asks for them, and close the run."""
        if compat.wandb_logs_model(self.logger):
            self._upload("model", sorted(self.folder.glob("checkpoints/last.ckpt")))
            self._upload("eigenbasis", sorted(self.folder.glob("*eigenbasis.pt")))
        self._close(exit_code=0)

    def _upload(self, kind: str, paths: list[Path]) -> None:
        import wandb

        if paths:
            run = self.logger.experiment
            artifact = wandb.Artifact(f"{kind}-{run.id}", type=kind)
            for path in paths:
                artifact.add_file(str(path), policy=self.logger.add_file_policy)
            run.log_artifact(artifact)

    def _close(self, exit_code: int) -> None:
        run = self.logger.experiment
        unsynced = run.settings.sync_dir if run.offline else None
        run.finish(exit_code)
        if unsynced:
            login = "wandb login && " if self._lacks_login else ""
            line = f"{login}wandb sync {shlex.quote(unsynced)}"
            tqdm.write(f"To upload the W&B run: {line}", file=sys.stderr)  # Keeps a bar intact.
