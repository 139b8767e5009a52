"""Fitting a spectrum to a model's features, and scoring it."""
