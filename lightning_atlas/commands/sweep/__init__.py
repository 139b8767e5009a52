"""`lightning-atlas sweep`: a grid of runs."""
