"""Every error that opdock raises on purpose."""


class Error(Exception):
    """The base of all of them."""


class ModelError(Error):
    """A model, or one use of an operator, is malformed or contradicts itself."""


class InputError(Error):
    """A tensor or argument does not fit the call that it was given to."""


class UnsupportedError(Error):
    """The request is valid, but none of the chosen backends can carry it out."""


class BackendError(Error):
    """A backend is unknown, broken, or failed while it worked."""


class StreamTimeoutError(Error, TimeoutError):
    """A wait ran out of time. The work goes on."""
