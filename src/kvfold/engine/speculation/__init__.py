"""Speculative decoding: who drafts a sequence's next tokens, and how many are worth verifying."""
