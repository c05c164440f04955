"""From arrays to a launch: checks, promotion, allocation, and an adapter per library."""
