"""Describes slabs to the native module. It imports no torch, since offload workers use it too."""

import functools

from kvfold.kernels import _native
from kvfold.paging.layout import PageFormat
from kvfold.paging.spill_file import CheckedFile


@functools.cache
def native_format(page: PageFormat) -> _native.PageFormat:
    kind = _native.PageKind[page.kind]
    return _native.PageFormat(kind=kind, bits=page.bits, tokens=page.tokens, width=page.width, group=page.group)


def offloaded_slab(
    page: PageFormat, count: int, file: CheckedFile | None, block_bytes: int, by_token: bool
) -> _native.Slab:
    """Describe a slab of offloaded pages. `file` is None if another process attends to them."""
    return _native.Slab.offloaded(
        native_format(page),
        pages=count,
        page_bytes=page.nbytes,
        block_bytes=block_bytes,
        by_token=bool(by_token),
        file=_native.SpillFile(descriptor=file.fileno(), checksum_key=file.key, stamps=file.stamps) if file else None,
    )
