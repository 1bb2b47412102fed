"""Tells models apart, so that a cache is never used with another one."""
