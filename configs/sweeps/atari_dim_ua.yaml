# DIM-UA and ST-DIM on the paper's 19 games, at the recipes' short budget.
recipes: [dim_ua.yaml, st_dim.yaml]
games: [
  Asteroids, Bowling, Boxing, Breakout, DemonAttack, Freeway, Frostbite, Hero, MontezumaRevenge,
  MsPacman, Pitfall, Pong, PrivateEye, Qbert, Seaquest, SpaceInvaders, Tennis, Venture, VideoPinball
]
seeds: [0]
