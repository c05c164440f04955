"""The CUDA back end: kernels compiled by numba.cuda and launched through the driver."""
