"""The errors that a user can cause. Each message says what to change."""

import difflib
import logging
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class Error(Exception):
    """The base of all of kvfold's errors."""


class RecipeError(Error, ValueError):
    """A recipe is malformed, or does not suit the model."""


class InputError(Error, ValueError):
    """An argument, a setting, a file or a forward pass that kvfold cannot take."""


class ContextLengthError(InputError):
    """A prompt is longer than the model's context."""


class WeightsTooLargeError(InputError):
    """A model's weights do not fit in the free memory."""


class DamagedError(InputError):
    """Stored data does not match its checksums, or is not what it claims to be."""


class UnsupportedModelError(Error):
    """The model does something that kvfold would not reproduce."""


class CacheFullError(Error):
    """A forward pass would take the cache past `max_bytes`, and the cache is unchanged. Or a request is too large for
    an engine's `kv_memory`."""


class QueueFullError(Error):
    """An engine's queue has reached `max_waiting`. Try again later."""


class SpillError(Error):
    """A spill directory, a spill file or a worker has failed."""


class SlowKernelWarning(RuntimeWarning):
    """Attention is not running on the fast kernel, and the user did not ask for that."""


class StoreWarning(RuntimeWarning):
    """A tier of a store is failing or too small. The tokens that it lacks are recomputed."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a mistyped word, and lists all choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Choose from: {', '.join(choices)}."


def summarize(error: BaseException) -> str:
    """Return the first line of a library's error without its full stop, to be quoted inside one of our messages."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def first_invalid_field(error: "ValidationError") -> tuple[str, str]:
    """Return the path of the first field that pydantic refused, such as `messages.0.role`, and the reason."""
    first = error.errors(include_input=False)[0]
    return ".".join(map(str, first["loc"]))[:80], first["msg"]


def forget_frames(error: BaseException) -> None:
    """Replace the traceback by a note. Its frames would keep caches alive for as long as anyone holds the error."""
    if error.__traceback__:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    error.__traceback__ = error.__context__ = error.__cause__ = None


def log_failure(error: BaseException, of: str = "A request") -> None:
    """Log an unexpected error's type and traceback, but not its message, which could quote a prompt."""
    forget_frames(error)
    frames = getattr(error, "__notes__", [""])[-1]
    logging.getLogger("kvfold").error("%s failed with %s at:\n%s", of, type(error).__name__, frames)
