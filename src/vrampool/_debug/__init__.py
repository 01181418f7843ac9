"""Finding problems in a running program: leak checks and recording."""
