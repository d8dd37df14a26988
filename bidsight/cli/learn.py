"""`bidsight learn`."""

from typing import Annotated

from typer import Option

from bidsight.cli import options


def learn(
    bundle: options.ServedBundle = None,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    state: options.State = None,
    attribution_window: options.AttributionWindow = None,
    bid_expiry: options.BidExpiry = None,
    shards: options.Shards = None,
    shard: Annotated[
        int | None, Option(help="The one shard to take, from 0.", show_default="all")
    ] = None,
    learning_memory: options.LearningMemory = None,
    no_debias: options.NoDebias = None,
) -> None:
    """Run the learner by itself. A second one stands by, and takes over if the first dies.

    Each option is also a variable: --redis is BIDSIGHT_REDIS.
    """
    given = dict(locals())
    from bidsight_service.learning import learner
    from bidsight_service.settings import Settings

    learner.learn(Settings.load(**given))
