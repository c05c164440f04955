"""Matrix products: a blocked GEMM for the CPU, and a GEMM with gathered operands for the GPU."""
