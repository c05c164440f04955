"""Plans, and what runs them: threads, the compilers and their cache, and the CUDA driver."""
