"""Formulas as expression graphs: tracing, derivatives and elementary functions. No arrays here."""
