"""The figures of a single run."""
