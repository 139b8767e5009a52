"""What a model was trained on, and keeping that out of the splits that it is scored on."""
