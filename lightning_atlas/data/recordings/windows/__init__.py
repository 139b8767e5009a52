"""From rows to windows: their lengths, where they start, and the scaled signal that they cut."""
