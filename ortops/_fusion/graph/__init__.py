"""What is known about a graph: symbolic sizes, shapes, constants and the meaning of axes."""
