# The DIM-UA paper's main table, at 10,000 steps: about 40 hours of one core.
recipes: [st_dim.yaml, dim_ua.yaml]
overlays: [paper/atari_10k.yaml]
games: [
  Asteroids, Bowling, Boxing, Breakout, DemonAttack, Freeway, Frostbite, Hero, MontezumaRevenge,
  MsPacman, Pitfall, Pong, PrivateEye, Qbert, Seaquest, SpaceInvaders, Tennis, Venture, VideoPinball
]
seeds: [0]
