"""From a checked request to forward passes."""
