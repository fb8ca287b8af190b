"""What caching costs over a day and a month of real traffic."""
