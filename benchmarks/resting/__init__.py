"""Programs that sleep, overflow, or share the card."""
