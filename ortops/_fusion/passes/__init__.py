"""Steps over the whole model, and their order."""
