"""One technique a file. Each is applied to a plain model from outside, and keeps its names."""
