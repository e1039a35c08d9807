"""The ops that need Python: those made of other ops, kernels, and the fallback to the CPU."""
