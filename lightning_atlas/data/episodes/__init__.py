"""What Atari and other trajectories share: the frame cache, its splits and its inventory."""
