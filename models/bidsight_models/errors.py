"""Bidsight's exceptions. Each message names the cause and, where there is one, the remedy."""


class BidsightError(Exception):
    """The root of every error that a user can mend."""


class InputError(BidsightError):
    """A file, a frame or a setting can't be used as it is."""


class RequestError(BidsightError):
    """A scoring request or an event is malformed. The message names the field."""


class BundleError(BidsightError):
    """A bundle is missing, damaged or from a newer release."""


class TrainingError(BidsightError):
    """A trained model failed its checks and was not published."""


class ServiceError(BidsightError):
    """The service or the learner can't start."""
