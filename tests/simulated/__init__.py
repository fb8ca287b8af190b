"""A provider, gateways and production traffic that share no code with capkit, and so can check its figures."""
