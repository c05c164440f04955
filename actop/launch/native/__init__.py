"""The part of a call that runs as machine code: reading arrays and filling in a job."""
