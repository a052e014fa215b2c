"""The rules that write `Attention`."""
