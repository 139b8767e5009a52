# Your own recordings: add --data.path FILE_OR_FOLDER, and --data.label_columns "[NAME]" for a probe.
# Choose the window for your signal. The lag follows it, so that a pair shares no samples.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.KernelContrastive
  init_args:
    encoder:
      class_path: lightning_atlas.networks.WindowEncoder
    # A bounded kernel, so that a few odd windows cannot dominate the loss.
    head: hypersphere
    loss: nt_xent_logistic
data:
  class_path: lightning_atlas.data.SequenceDataModule
  init_args:
    window: 32
    batch_size: 256
    # Against memorising. The data decides how much of each it needs.
    noise: auto
    min_lag: auto
trainer:
  max_steps: 1000
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 32
  limit_test_batches: 32
  callbacks:
    - class_path: lightning_atlas.callbacks.BestWeights
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        num_components: 8
        lag_multiples: [2, 4, 8]
    - class_path: lightning_atlas.callbacks.Discrepancy
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        protocols: [whitened]
        eigenfunctions: 8
