"""PyTorch programs that need more than the card, and what users do about it by hand."""
