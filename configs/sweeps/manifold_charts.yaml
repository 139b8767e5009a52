# Charts on four bent spheres: ours against the published atlas, and then a grid search around the
# 4 charts of 11 units that `suggest` gives.
recipes: [manifolds.yaml]
seeds: [0]
grids:
  - seeds: [0, 1, 2, 3, 4]
  - seeds: [0, 1, 2]
    overrides: {model.specialise: false}
  - overrides: {model.num_charts: [1, 2, 8], model.chart_dim: [3, 11, 44]}
  - overrides: {model.chart_dim: [3, 44]}
