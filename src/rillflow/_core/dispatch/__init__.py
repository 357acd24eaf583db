"""The way from a public call to its kernel.

1. `entry`: every operator is wrapped by one function, which looks up a plan by the call's key
   (`keys`). A call that can have no key may be taken by `overrides`.
2. With no plan, the operator's Python runs, under `autocast`. It is a *composite*: checks, and
   calls of primitives.
3. `primitive`: a primitive looks up a plan of its own, or else the `Call` for its operands' specs.
4. `call`: a `Call` promotes and records autograd. Then a handler takes it, if an operand is sparse,
   global or traced; otherwise it runs the kernel that the device's `Backend` bound to it.

`plans` counts the keys that miss. For one that has come a few times, `recorder` runs the composite
on placeholders, and `emitter` writes the steps that it noted as one Python function: the plan.
"""
