"""The passes that need no back end. Each changes a program in place, and keeps its results."""
