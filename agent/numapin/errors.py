"""Errors whose message is written for the user, and is shown without a traceback."""


class NumapinError(Exception):
    """Names the cause and, where there is one, the fix."""


class InputError(NumapinError, ValueError):
    """A file, flag, annotation or parameter that cannot be used."""


class Refusal(NumapinError):
    """A request that cannot be met. Nothing has changed."""


class StoreError(NumapinError):
    """The ledger could not be read or written."""
