"""The measurements and tables behind the command line."""
