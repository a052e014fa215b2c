"""The rules of `--precision`: products with a constant weight, and the work around them."""
