"""Every loop over array elements, for the CPU and for CUDA, and the two back ends."""
