"""The bytes of one KV head. The live page tables and `cache.sizing.SizeModel` both count with these functions."""

from kvfold.paging.layout import Layout, Layouts, Selection

PAGE_ID_BYTES = 4
PAGE_TABLE_BYTES = 2 * PAGE_ID_BYTES + 4 * 8
"""A head's page table before it lists any body page: the ids of its residual page and frame, and four counters."""
EVICTED_COUNTER_BYTES = 8
SPILLER_COUNTER_BYTES = 3 * 4


def visible_tokens(tokens: int, window: int) -> int:
    """Return how many of a sequence's tokens the next query can attend to. A `window` of 0 does not slide."""
    return min(tokens, window - 1) if window else tokens


def body_pages(layout: Layout, length: int, start: int = 0, *, only_full: bool = False) -> int:
    """Return the body pages of a head that has seen `length` tokens, of which those before `start` have slid out."""
    page = layout.body.tokens
    packed = max(length - layout.sinks - layout.recent, 0) // layout.step * layout.step
    return max((packed // page if only_full else -(-packed // page)) - max(start - layout.sinks, 0) // page, 0)


def fixed_bytes(layout: Layout, *, has_body: bool = True) -> int:
    """Return the bytes of a head's residual page, and of its frame, which is allocated with the first body page."""
    residual = layout.residual_page.nbytes if layout.residual else 0
    return residual + (layout.frame.nbytes if layout.framed and has_body else 0)


def head_bytes(layout: Layout, pages: float) -> float:
    """Return the bytes of one head's keys, or values, with this many body pages, including the page table."""
    return PAGE_TABLE_BYTES + fixed_bytes(layout, has_body=pages > 0) + pages * (layout.body.nbytes + PAGE_ID_BYTES)


def most_head_bytes(layout: Layout, tokens: int, longest: int, spare_pages: int) -> int:
    """Return an upper bound on `head_bytes`, among heads that hold `tokens` on average and at most `longest`."""
    # Every head's page table is as wide as the longest head's.
    pages, columns = (-(-count // layout.body.tokens) + spare_pages for count in (tokens, longest))
    return PAGE_TABLE_BYTES + fixed_bytes(layout) + pages * layout.body.nbytes + columns * PAGE_ID_BYTES


def most_resident_bytes(layouts: Layouts, longest: int, resident_pages: int) -> int:
    """Return an upper bound on a head's keys and values, if it offloads all full pages but `resident_pages`."""
    keys, values = layouts
    total, page = 0, keys.body.tokens
    pack_together = (keys.recent, keys.step) == (values.recent, values.step) and not keys.body.by_channel
    for layout, partner in ((keys, values), (values, keys)):
        # Packed keys stay resident until their values are packed too, and the reverse.
        waiting = 0 if pack_together else max(partner.residual - layout.recent, 0)
        total += most_head_bytes(layout, waiting + resident_pages * page, longest + page, 1)
    return total


def record_bytes(layouts: Layouts) -> int:
    """Return the bytes of one token's packed key and value."""
    return sum(layout.body.nbytes for layout in layouts) // layouts[0].body.tokens


def summary_layout(selection: Selection, layouts: Layouts) -> Layout:
    """Return the layout of a head's page summaries, which has one page for each full page of keys."""
    return Layout(selection.page(layouts[0].body))
