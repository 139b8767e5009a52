"""What a run fitted on its own data, carried over to other data."""
