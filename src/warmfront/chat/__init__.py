"""A model's chat format: prompts to tokens, and logits to content blocks."""
