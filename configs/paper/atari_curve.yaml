# The papers' data and full probe, over any Atari recipe, for 10,000 of their 125,000 steps at most.
# The probe is fitted at every validation, which gives the score against steps.
use_paper_model: true
data:
  init_args:
    pretrain_steps: 100000
    probe_steps: 50000
trainer:
  max_steps: 10000
  val_check_interval: 2500
  callbacks:
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        whitened_max_epochs: 10
    - class_path: lightning_atlas.callbacks.AtlasMonitor
