"""What callbacks share: the frozen model, its untrained control, and reading loaders."""
