"""Generators, and the operators that draw from them."""
