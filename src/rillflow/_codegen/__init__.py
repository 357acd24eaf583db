"""The kernel language and its vector math, for any device; the compiler and its cache."""
