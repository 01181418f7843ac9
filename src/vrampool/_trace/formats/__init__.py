"""The readers: each turns one kind of file into rows, which `pairing` makes a trace of."""
