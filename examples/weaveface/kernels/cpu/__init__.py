"""Whole layers on Numba, for channels that fill whole vectors."""
