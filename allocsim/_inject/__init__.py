"""All the code that runs inside the user's Python.

That may be any Python from 3.9 on, in which allocsim is not installed. So these modules import only
the standard library, the user's own libraries, ``errors`` and ``_util.files``, and they import
allocsim's modules relatively. ``startup/sitecustomize.py`` is the way in.
"""
