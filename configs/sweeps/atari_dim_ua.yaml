# DIM-UA on its paper's 19 games, at the recipe's short budget.
recipes: [dim_ua.yaml]
games: [
  Asteroids, Bowling, Boxing, Breakout, DemonAttack, Freeway, Frostbite, Hero, MontezumaRevenge,
  MsPacman, Pitfall, Pong, PrivateEye, Qbert, Seaquest, SpaceInvaders, Tennis, Venture, VideoPinball
]
seeds: [0]
