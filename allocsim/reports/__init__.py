"""Results as text for a terminal, and as a page. A report only formats what it is given."""

from typing import Any

from allocsim._util import display
from allocsim.reports.sentences import sentence


def _page(result: Any) -> str:
    from allocsim.reports.page import render  # It is slow to import.

    return render(result)


display.renderers.sentence, display.renderers.page = sentence, _page
