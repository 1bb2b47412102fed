"""Fits what some recipes need to know of a model, and keeps it in a file."""
