"""Named variables that stay on the GPU between calls."""
