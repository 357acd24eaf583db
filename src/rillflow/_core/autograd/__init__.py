"""Reverse mode: the recorded graph, the rules that its nodes apply, and the engine."""
