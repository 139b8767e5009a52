"""Comparing several runs."""
