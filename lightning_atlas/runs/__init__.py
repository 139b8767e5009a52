"""A run's folder: its record, checkpoints, resuming, metrics, signals and W&B."""
