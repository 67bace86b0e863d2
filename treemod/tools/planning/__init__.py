"""`tm.plan`: the memory and the work of one step, from a trace.

In the order in which a plan is made:

1. `request` checks the arguments, and `step` traces the step on their shapes.
2. `graph` reads the jaxpr, and `splits` works out each array's share of a device.
3. `fusion` and `schedule` imitate XLA, to find what is in memory at each moment.
4. `estimate` adds that up, `display` words it, and `advice` plans edited steps.
"""
