"""What `vrampool run` does inside each process of a program."""
