"""The figures of a measurement, with their captions."""
