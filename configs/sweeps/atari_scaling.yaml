# The DIM-UA paper's scaling figure on one game: 512, 2,048 and 16,384 units in all, split among
# 1, 2, 4 or 8 charts. One chart is ST-DIM.
recipes: [dim_ua.yaml]
games: [Pong]
seeds: [0]
grids:
  - recipes: [st_dim.yaml]
    overrides: {model.feature_dim: [512, 2048]}
  - recipes: [st_dim_wide.yaml, dim_ua.yaml]
  - overrides: {model.chart_dim: [128, 512]}
  - overrides: {model.num_charts: 8, model.chart_dim: [64, 256, 2048]}
  - overrides: {model.num_charts: 2, model.chart_dim: [256, 1024, 8192]}
  # The size that `suggest` gives for Pong, and one between it and the grid above.
  - overlays: [per_chart.yaml] # The recipe's own KernelPCA needs 31 features.
    overrides: {model.num_charts: 1, model.chart_dim: 17}
  - overrides: {model.num_charts: 1, model.chart_dim: 64}
