"""Data that is generated, so that its true structure is known."""
