"""Sizing an atlas from the data: its intrinsic dimension, and its nearly separate pieces."""
