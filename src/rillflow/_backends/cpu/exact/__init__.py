"""Small kernels that give exactly the array kernels' bits, for plans.

A small call starts on NumPy, which compiles nothing and costs little for a new shape. Once it has
a plan, it changes to a compiled kernel if no bit of its result can change: copies, selections,
integer arithmetic, single floating-point operations, and sums in a fixed order. Any other primitive
must keep to one kernel for given metadata.

An exact kernel keeps to the rules in `runtime.replay`, and has one result. The array kernel runs
in its place, and raises its usual error, if it calls `decline_if` or if a number fits no word.
"""
