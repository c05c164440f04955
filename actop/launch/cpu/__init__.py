"""The CPU back end: vector kernels, run on numba's threads where that pays."""
