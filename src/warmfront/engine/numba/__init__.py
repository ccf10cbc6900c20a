"""A CPU engine whose kernels Numba compiles for the machine that it runs on."""
