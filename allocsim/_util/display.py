"""A result as a web page, and so in a notebook."""

import html
import importlib
import os

from allocsim._util.files import PAGE, write_atomically


class Displayed:
    def to_html(self) -> str:
        """One page that works offline."""
        # By name, as reports stand above results, and are slow to import.
        page: str = importlib.import_module("allocsim.reports.page").render(self)
        return page

    def save_html(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_html().encode(errors="replace"), PAGE)

    def _repr_html_(self) -> str:
        style = "width:100%;height:46rem;border:0"
        content = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{content}"></iframe>'
