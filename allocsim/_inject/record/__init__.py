"""The part of ``record`` that runs inside the user's program.

That may be another Python, from 3.9 on, in which allocsim is not installed. So these modules use
the standard library alone, and import each other relatively.
"""

FORMAT = 1
"""The version of the metadata that a recording holds under the key ``allocsim``."""

MAX_EVENTS = 2_000_000
"""The default limit. PyTorch makes a Python dict of each event as it saves, which takes memory."""
