"""Pairs of augmented views of images."""
