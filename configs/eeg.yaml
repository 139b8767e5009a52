# EEG, MEG and other rhythmic signals: add --data.path FILE_OR_FOLDER. Events become the labels.
# See docs/guides/eeg.md.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.KernelContrastive
  init_args:
    encoder:
      class_path: lightning_atlas.networks.FilterBank
    head: gaussian
    loss: nt_xent
    temperature: 8.0
    learn_temperature: false
    learning_rate: 0.01
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args:
        T_max: ${trainer.max_steps}
data:
  class_path: lightning_atlas.data.SequenceDataModule
  init_args:
    window: 1s
    batch_size: 64
    group_by: folder
    scale_by: recording
    # Otherwise the model could win by telling the recordings apart.
    negatives_from: recording
trainer:
  max_steps: 1500
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 32
  limit_test_batches: 32
  callbacks:
    - class_path: lightning_atlas.callbacks.BestWeights
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        num_components: 9
    - class_path: lightning_atlas.callbacks.LinearProbe
    - class_path: lightning_atlas.callbacks.FilterMonitor
