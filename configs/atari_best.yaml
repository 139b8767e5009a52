# Our highest-scoring recipe for Atari: atari_fast.yaml with corners counted too, four times the
# width, and all of the benchmark's frames. It was tuned on the validation splits of Pong, Boxing,
# Ms. Pac-Man and Space Invaders. Add --data.game NAME for another game.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.EdgePrediction
  init_args:
    feature_dim: 1024
    num_edges: 4096
    num_shapes: 8192
    num_cells: 4096
    learning_rate: 0.001
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args:
        T_max: ${trainer.max_steps}
data:
  class_path: lightning_atlas.data.AtariARIDataModule
  init_args:
    game: Pong
    batch_size: 256
    pretrain_steps: 100000
    probe_steps: 50000
trainer:
  max_steps: 300
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 8
  limit_test_batches: 8
  callbacks:
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        whitened_max_epochs: 4 # The features are white already.
