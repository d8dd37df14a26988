"""How good a model is: evaluation on a log, and backtests against other methods."""
