"""What collection workers run. Nothing here imports torch, so a worker starts at once."""
