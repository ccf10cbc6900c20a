"""Finding, downloading and converting weights."""
