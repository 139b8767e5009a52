"""Vision models from timm and Hugging Face, each behind its own preprocessing."""
