"""The parts of compare.py: what is timed, through which interfaces, and how."""
