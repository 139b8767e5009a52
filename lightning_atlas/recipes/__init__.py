"""Finding, reading and comparing configs."""
