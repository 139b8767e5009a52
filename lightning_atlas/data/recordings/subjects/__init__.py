"""Which rows belong together: the recordings of a long table, groups, and splits."""
