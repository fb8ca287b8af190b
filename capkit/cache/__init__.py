"""Whether the caching that requests ask for is delivered, and if not, why."""
