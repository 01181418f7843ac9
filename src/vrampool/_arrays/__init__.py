"""Arrays: our own, other libraries', and handing memory from one to the other."""
