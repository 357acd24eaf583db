"""Key-value stores that processes share. They hold bytes, and never unpickle or run any."""
