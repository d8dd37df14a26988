"""Bidsight: debiased click, price and bid estimates for real-time bidders."""
