"""Reading a mask as a formula, and turning it into a band, flags and a bias."""
