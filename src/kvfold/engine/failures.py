"""Errors that nobody expected: they must neither keep pages alive nor put a prompt in the log."""

import logging
import traceback


def forget_frames(error: BaseException) -> None:
    """Keeps the traceback as a note. Its frames would hold caches for as long as anyone holds the error."""
    if error.__traceback__:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    error.__traceback__ = error.__context__ = error.__cause__ = None


def log_failure(error: BaseException, of: str = "A request") -> None:
    """Without the message, which could quote the prompt."""
    forget_frames(error)
    frames = getattr(error, "__notes__", [""])[-1]
    logging.getLogger("kvfold").error("%s failed with %s at:\n%s", of, type(error).__name__, frames)
