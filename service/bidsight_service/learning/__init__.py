"""Learning from outcomes.

Workers (`link`) append decisions and events to a Redis stream. The learner (`learner`) joins them,
updates the online model, and publishes its coefficients back to the workers.
"""
