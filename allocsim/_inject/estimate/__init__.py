"""The program that ``estimate`` runs on the virtual GPU: an ordinary script for an ordinary job.

Like ``playing``, it may run in a Python in which allocsim is not installed.
"""
