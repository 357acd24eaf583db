"""Capturing a function as a program whose sizes may vary. Start at `ir.py` and `capture.py`."""
