"""Whether the answers got worse on a route, and what a rule fixed in advance makes of that."""
