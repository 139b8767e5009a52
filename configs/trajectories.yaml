# Any environment or stored episodes: add --data.env ID or --data.path PATH.
# An environment is learned from pixels, and its true state is probed.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.STDIM
  init_args:
    feature_dim: 256
    learning_rate: 0.001
data:
  class_path: lightning_atlas.data.TrajectoryDataModule
  init_args:
    frame_stack: 3
    image_size: 48
    # On a bright, still background the units can die. Set it to false for a moving camera.
    subtract_background: true
    steps: 16000
    batch_size: 32
trainer:
  max_steps: 1200
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 32
  limit_test_batches: 32
  callbacks:
    - class_path: lightning_atlas.callbacks.BestWeights
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        protocols: [whitened]
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        num_components: 8
        num_pairs: 4000
        num_held_out_pairs: 2000
