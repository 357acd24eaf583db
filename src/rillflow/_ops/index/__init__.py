"""Operators that read, write or find positions."""
