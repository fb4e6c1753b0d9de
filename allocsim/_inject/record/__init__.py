"""The part of ``record`` that runs inside the user's program.

That may be another Python, from 3.9 on, in which allocsim is not installed. So these modules use
the standard library alone, and import each other relatively.
"""

FORMAT = 1
"""Of what a recording holds under the key ``allocsim``."""

MAX_EVENTS = 2_000_000
"""By default. PyTorch makes a Python dict of each as it saves them, so host memory sets a limit."""
