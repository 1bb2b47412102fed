"""Pages, the pool that owns them, and a page table for each KV head."""
