"""The prefix store: its keys, its entries, and the tiers that hold them."""
