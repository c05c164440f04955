"""The part of a call that runs as machine code: reading its arrays, and running its plan."""
