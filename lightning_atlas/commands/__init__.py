"""The command line: one module for each command, its parser, and the checks made before a run."""
