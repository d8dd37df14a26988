"""The demo: a bidder in a simulated market, talking to the real service over HTTP."""
