"""Keeps Python's garbage collector from walking the objects of torch and transformers."""

import atexit
import gc


def freeze_objects() -> None:
    """Leave all objects that exist now out of collections, until the process exits."""
    gc.freeze()
    # Otherwise Triton, which transformers imports, reports hundreds of its objects as leaked.
    atexit.unregister(gc.unfreeze)
    atexit.register(gc.unfreeze)
