"""A result as a web page, and so in a notebook."""

import html
import importlib
import os
from contextlib import suppress

from allocsim.errors import InputError
from allocsim.files import check_output, write_atomically


def check_page_output(path: str | os.PathLike[str]) -> None:
    """In ``--html job/*`` the shell makes a trace the page's name, so only a page is replaced."""
    target = check_output(path)
    with suppress(OSError), target.open("rb") as file:
        if file.read(1) and not target.name.lower().endswith((".html", ".htm", ".html.gz")):
            raise InputError(f"{os.fspath(path)}: the page would overwrite a file that is no page")


class Displayed:
    def to_html(self) -> str:
        """One page that works offline."""
        # By name, as reports stand above results, and are slow to import.
        page: str = importlib.import_module("allocsim.reports.page").render(self)
        return page

    def save_html(self, path: str | os.PathLike[str]) -> None:
        check_page_output(path)
        write_atomically(path, self.to_html().encode(errors="replace"))

    def _repr_html_(self) -> str:
        style = "width:100%;height:46rem;border:0"
        content = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{content}"></iframe>'
