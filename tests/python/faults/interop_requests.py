"""A call of each route that follows someone else's standard."""

INTEROP = {}
