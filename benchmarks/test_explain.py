"""Reading long logs, and the page for a large trace."""

import shutil
import time

import pytest

import allocsim

ERROR = (
    "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a "
    "total capacity of 24.00 GiB of which 1.00 GiB is free.\n"
)
LINES = {
    "an ordinary log": "2026-01-02 03:04:05 INFO step 17: loss 2.31, memory 1234 MiB, 5.1 it/s\n",
    "a log of nothing but errors": ERROR,
    "a log on one line": ERROR.strip(),
}


@pytest.mark.parametrize("kind", LINES)
def test_a_long_log(report, tmp_path, kind):
    def seconds(size):
        (path := tmp_path / "log").write_text(LINES[kind] * (size // len(LINES[kind])) + ERROR)
        start = time.perf_counter()
        assert allocsim.explain(path).findings
        return time.perf_counter() - start

    megabytes = 100 if "ordinary" in kind else 10
    short, long = seconds(megabytes * 10**5), seconds(megabytes * 10**6)
    report(
        f"{megabytes} MB of {kind}, over a tenth of it",
        long / short,
        "about 10",
        f"{long:.1f} s against {short:.1f} s",
    )


def test_the_page(report, big_snapshot, tmp_path):
    from playwright.sync_api import sync_playwright

    large, small = tmp_path / "large.html", tmp_path / "small.html"
    allocsim.replay(big_snapshot).save_html(large)
    allocsim.replay("traces/k10.csv").save_html(small)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def seconds(path):
            (page := browser.new_page()).goto(path.as_uri())
            drawn = page.wait_for_selector("body[data-drawn]").get_attribute("data-drawn")
            page.close()
            return int(drawn) / 1000

        ours, least = (min(seconds(path) for _ in range(3)) for path in (large, small))
    detail = f"{ours:.1f} s against {least:.1f} s, and {large.stat().st_size / 1e6:.1f} MB"
    report(
        "the page's time to draw, over that for ten events",
        ours / least,
        "about 2 s and 8 MB",
        detail,
    )
