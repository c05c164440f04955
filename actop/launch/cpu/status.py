"""What a CPU kernel, `kernel(words, first_task, last_task)`, returns."""

DONE = 0
OUT_OF_MEMORY = -1  # the launch raises MemoryError
