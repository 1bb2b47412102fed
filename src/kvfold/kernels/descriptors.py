"""How the native module is told about a slab. No torch here, since workers use it too."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfold.pages.layout import PageFormat
from kvfold.placement.checksums import CheckedFile

Descriptor = tuple[NDArray[np.uint8], tuple[int, ...], tuple[int, ...], tuple[NDArray[np.uint32], ...] | None]

KINDS = {"float32": 0, "float16": 1, "bfloat16": 2, "rows": 3, "columns": 4, "int32": 5, "coded": 6}
_MEMORY, _FILE, _ELSEWHERE = range(3)
_NO_PAGES = np.empty((0, 0), np.uint8)
_NO_SHELF = _MEMORY, -1, 0, 0, 0, 0

NO_SLAB: Descriptor = _NO_PAGES, (0, 0, 0, 0, 0), _NO_SHELF, None


def _format(page: PageFormat) -> tuple[int, ...]:
    return KINDS[page.kind], page.bits, page.tokens, page.width, page.group


def in_memory(page: PageFormat, data: NDArray[Any]) -> Descriptor:
    return data, _format(page), _NO_SHELF, None


def on_shelf(page: PageFormat, count: int, file: CheckedFile | None, block_bytes: int, by_token: bool) -> Descriptor:
    """Without a file, the pages are another process's to attend to."""
    place = (_ELSEWHERE, -1) if file is None else (_FILE, file.fileno())
    return (
        _NO_PAGES,
        _format(page),
        (*place, block_bytes, int(by_token), count, page.nbytes),
        (file.key, file.stamps) if file else None,
    )
