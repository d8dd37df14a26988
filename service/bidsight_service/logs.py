"""Logging, set up alike in every process of the service."""

import logging


def configure_logging() -> None:
    """Send Bidsight's notes, and everybody's warnings, to standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    logging.getLogger("bidsight_service").setLevel(logging.INFO)
