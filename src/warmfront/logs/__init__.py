"""Log files in, exchanges out."""
