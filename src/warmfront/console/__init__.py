"""The live pages, their data and the playground."""
