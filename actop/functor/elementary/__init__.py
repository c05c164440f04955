"""Elementary functions in terms of arithmetic and bit operations, written once for every target.

Each takes the precision first. None branches, except sin and cos on huge arguments.
"""
