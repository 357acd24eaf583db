"""Automatic parallelism: choosing all of a step's shardings together.

A step is traced twice. The first time, a `Survey` notes its calls on global tensors. `model` prices
their strategies as an `assignment`, and `search` finds the cheapest. The second time, a `Guide`
imposes those. Resharding always starts from what a tensor really has, so no plan can change a
result.
"""
