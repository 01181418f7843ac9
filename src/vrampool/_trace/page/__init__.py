"""The report's page: its templates, its scripts, and what fills them."""
