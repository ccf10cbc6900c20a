"""Routes, request checks and replies."""
