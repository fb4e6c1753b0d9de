"""A result as one web page that works offline."""

from allocsim.reports.page.document import render

__all__ = ["render"]
