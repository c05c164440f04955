"""Maps a program over memory: the loop plan, the two back ends and the kernel cache."""
