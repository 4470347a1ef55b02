"""Errors whose message is meant for the user: one line with the cause and the remedy."""


class ExplogError(Exception):
    """The base of every error that explog raises on purpose."""


class UsageError(ExplogError, ValueError):
    """An argument cannot be used. The command line exits with status 2."""


class LogError(ExplogError):
    """A file cannot be read as a log. The command line exits with status 1."""
