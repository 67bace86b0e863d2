"""`tm.plan`: the memory and the work of one step, from a trace."""
