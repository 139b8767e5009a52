"""What Atari and other trajectories share: the frame cache, and how frames become inputs."""
