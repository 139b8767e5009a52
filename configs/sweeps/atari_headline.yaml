# Our own recipes on the DIM-UA paper's 19 games.
recipes: [atari_best.yaml, atari_fast.yaml]
games: [
  Asteroids, Bowling, Boxing, Breakout, DemonAttack, Freeway, Frostbite, Hero, MontezumaRevenge,
  MsPacman, Pitfall, Pong, PrivateEye, Qbert, Seaquest, SpaceInvaders, Tennis, Venture, VideoPinball
]
seeds: [0]
