# Does a longer run head for the published score? ST-DIM and DIM-UA for 10,000 steps on Boxing.
overlays: [paper/atari_curve.yaml]
games: [Boxing]
seeds: [0]
grids:
  - recipes: [st_dim.yaml]
    overrides:
      trainer.val_check_interval: 1250 # One epoch. A probe of 256 features costs little.
  - recipes: [dim_ua.yaml]
