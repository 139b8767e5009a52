# The papers' model and budget, over any Atari recipe: up to 100 epochs on 100,000 steps of play,
# stopping after 15 epochs without a better validation loss, and the full probe on another 50,000.
use_paper_model: true
data:
  init_args:
    pretrain_steps: 100000
    probe_steps: 50000
trainer:
  max_steps: -1
  max_epochs: 100
  val_check_interval: 1.0
  check_val_every_n_epoch: 1
  limit_val_batches: 1.0
  limit_test_batches: 1.0
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        patience: 15
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        at_validation: false  # The full probe costs more than an epoch of training.
    - class_path: lightning_atlas.callbacks.AtlasMonitor
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        num_components: 32
        num_pairs: 40000
    - class_path: lightning_atlas.callbacks.Discrepancy
