"""Errors that a user can fix. Each carries the exit code that the command line gives for it."""

from collections.abc import Iterable


class TunefleetError(Exception):
    """The base of every error that tunefleet raises on purpose."""

    exit_code = 2


class NoAnswer(TunefleetError, LookupError):
    """No config is known for what was asked."""

    exit_code = 1


class BadInput(TunefleetError, ValueError):
    """Something that the user wrote is wrong. The message names the cause and the fix."""

    exit_code = 2


class NotTunable(BadInput):
    """A recorded call is sound, but its configs can't be judged alone. A job reports this, and never raises it."""

    def __init__(self, message: str, kind: str = "skipped") -> None:
        super().__init__(message)
        self.kind = kind  # of the finding


class Unavailable(TunefleetError, RuntimeError):
    """A device, a compiler, the cluster or the store is missing or can't be reached."""

    exit_code = 3


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a misspelt word to the nearest choice, or lists the choices."""
    import difflib

    by_lowercase = {choice.lower(): choice for choice in choices}
    if word.lower() in by_lowercase:
        return f"Did you mean {by_lowercase[word.lower()]}?"
    near = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    if near:
        return f"Did you mean {by_lowercase[near[0]]}?"
    return f"The choices are: {', '.join(sorted(by_lowercase.values()))}." if by_lowercase else "There are none."
