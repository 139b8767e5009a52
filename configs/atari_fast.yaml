# Our own recipe for Atari: edge counts, one trained layer and whitening. It was tuned on the
# validation splits of Pong, Boxing and Ms. Pac-Man. Add --data.game NAME for another game.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.EdgePrediction
  init_args:
    feature_dim: 256
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args:
        T_max: ${trainer.max_steps}
data:
  class_path: lightning_atlas.data.AtariARIDataModule
  init_args:
    game: Pong
    batch_size: 256
    pretrain_steps: 30000
    probe_steps: 50000
trainer:
  max_steps: 600
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 8
  limit_test_batches: 8
  callbacks:
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        whitened_max_epochs: 10 # The features are white already.
