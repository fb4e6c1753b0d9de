"""The HTML page, in headless Chromium."""

import shutil

import numpy as np
import pytest

import allocsim
from allocsim.reports.page import drawings
from tests.support import planted
from tests.support.planted import MiB

SAMPLE = "traces/training.pickle.gz"
TRAP = "</script><img src=x onerror=document.title='run'>{{ 7*7 }}.py"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. Afterwards no console message and no request beyond the file may have come."""
    complaints, pages = [], []

    def open_page(html, **options):
        (path := tmp_path / f"{len(pages)}.html").write_text(html, "utf-8")
        pages.append(page := browser.new_page(**options))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on(
            "request",
            lambda request: request.url == path.as_uri() or complaints.append(request.url),
        )
        page.goto(path.as_uri())
        if page.query_selector("#data"):
            page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


def drawn_top(page):
    return page.evaluate("Math.max(...timeline.data.at(-1).y)")


@pytest.mark.parametrize(
    ("arguments", "status", "heading"),
    [
        (["replay", SAMPLE, "--gpu", "t4"], 0, "The segments At the peak"),
        (["replay", SAMPLE, "--capacity", "8GiB"], 1, "The segments At the OOM"),
        (["replay", "traces/k10.csv", "--allocator", "cupy"], 0, "Over time"),
        (["tune", SAMPLE], 0, "Candidates"),
        (
            [
                "explain",
                "CUDA out of memory. Tried to allocate 2 MiB (GPU 0; 9 GiB total "
                "capacity; 8 GiB already allocated; 0 bytes free;",
            ],
            0,
            "The ledger At the failure",
        ),
    ],
)
def test_each_command_writes_a_page_that_fits_a_phone(
    command_line, show, tmp_path, arguments, status, heading
):
    text = command_line(*arguments, "--html", tmp_path / "out", status=status)
    page = show(
        (tmp_path / "out").read_text("utf-8"),
        viewport={"width": 380, "height": 700},
        color_scheme="dark",
    )
    assert " ".join(text.split()).startswith(page.inner_text("h1"))
    assert heading in page.locator("h2").all_inner_texts()
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_hovering_names_the_block_that_pins_and_its_text_stays_text(show, tmp_path):
    path = planted.pinning(filename=TRAP.replace("/", "")).snapshot(
        tmp_path / "trace", capacity="1500MiB"
    )
    table = f"| 0 {TRAP} On | 0000:00:04.0 Off |\n| 5MiB / 9MiB |\n| 0 N/A N/A 1 C {TRAP} 5MiB |"
    page = show(allocsim.explain(path, table).to_html())
    page.locator("canvas").first.hover(position={"x": 1, "y": 5})
    assert "2 MiB, in use" in page.inner_text("#tip")
    assert "{{ 7*7 }}.py:31 in step" in page.inner_text("#tip")
    assert TRAP in page.inner_text("main")
    assert (page.locator("img").count(), page.title() == "run") == (0, False)
    assert "OOM, asking for 1.01 GiB" in page.inner_text("#timeline")


def test_a_peak_of_one_event_survives_thinning_and_zooming(show, load, monkeypatch):
    monkeypatch.setattr(drawings, "MOST_POINTS", 9000)
    rows = ["alloc,a,1MiB\nfree,a"] * 20_000
    rows.insert(12_345, "alloc,b,900MiB\nfree,b")
    result = allocsim.replay(load("\n".join(["op,id,size", *rows])), allocator="none")
    assert len(drawings.kept_points(result.worst.timeline, [])) <= 9003
    page = show(result.to_html())
    assert drawn_top(page) == 900

    area = page.locator("#timeline .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 60, steps=4)
    page.mouse.up()
    page.wait_for_function("() => timeline.data[0].x[0] > 19000")
    assert drawn_top(page) == 900
    page.mouse.dblclick(box["x"] + 50, box["y"] + 50)
    page.wait_for_function("() => timeline.data[0].x[0] === 0")


def test_in_a_notebook(show, load):
    result = allocsim.replay(load("op,id,size\nalloc,a,5MiB\nfree,a"))
    frame = show(result._repr_html_()).frame_locator("iframe")
    frame.locator("body[data-drawn]").wait_for()
    assert frame.locator("h1").inner_text().startswith("The job peaks at 20 MiB")


def test_the_map_holds_all_that_is_reserved(pytestconfig):
    result = allocsim.replay(pytestconfig.rootpath / SAMPLE)
    (drawn,) = drawings.drawings(result.worst, result.trace)["maps"]
    by_kind, ledger = np.bincount(drawn["kinds"], drawn["sizes"]), result.worst.ledger
    assert by_kind.tolist() == [ledger.allocated, 0, ledger.stranded, 0, ledger.releasable]
    assert ledger.reserved == 11760 * MiB


def test_the_page_never_overwrites_an_input(command_line, save):
    path = save("op,id,size\nalloc,a,5")
    for command in ("replay", "tune", "explain"):
        assert "overwrite the input" in command_line(command, path, "--html", path, status=2)
