"""Getting bytes between the host and a device: copies, pinning, and hints for managed memory."""
