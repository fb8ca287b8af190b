"""Prices: looked up once, frozen into a run, and applied to token counts here."""

from capkit.prices.lookup import freeze_prices
from capkit.prices.rates import Bill, Rates, break_even_hit_rate, cost_usd, price, worst_case_usd

__all__ = [
    "Bill",
    "Rates",
    "break_even_hit_rate",
    "cost_usd",
    "freeze_prices",
    "price",
    "worst_case_usd",
]
