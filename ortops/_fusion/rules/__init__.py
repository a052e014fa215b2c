"""Local rewrites, a family per operator that they write."""
