# The DIM-UA paper's models and ablations at the recipes' one budget, with a control that it lacks:
# one head as wide as the chart that DIM-UA's probe reads.
games: [Pong, Boxing, Freeway]
seeds: [0]
grids:
  - recipes: [st_dim.yaml, dim_ua.yaml]
  - recipes: [st_dim.yaml]
    overrides: {model.feature_dim: 4096}
  - recipes: [st_dim_wide.yaml, dim_ua_no_dilation.yaml, dim_ua_uniform_prior.yaml]
  # The paper saw the wide ST-DIM collapse on Freeway in some seeds.
  - recipes: [st_dim_wide.yaml]
    games: [Freeway]
    seeds: [1, 2]
