"""The HTTP service, the event streams and the online learner."""
