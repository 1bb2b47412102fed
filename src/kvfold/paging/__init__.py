"""Pages, the pool that owns them, and the tables that give each head its own."""
