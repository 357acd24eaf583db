"""The way from a public call to its kernel."""
