"""Tokens in, logits out. The only package that imports an inference library."""
