"""What the page selects, by mouse, keyboard and touch, and what it keeps to itself."""

from dataclasses import replace
from pathlib import Path

import pytest

import allocsim
from allocsim.reports.page.document import render
from allocsim.trace import Frame, Stacks
from tests.support.browser import shown_moment
from tests.support.jobs import Job
from tests.support.planted import CUBLAS, MiB, Program

SAMPLE = str(Path(__file__).parents[2] / "traces/training.pickle.gz")
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}


@pytest.fixture(scope="module")
def sample():
    return allocsim.replay(SAMPLE).to_html()


def swipe(page, selector, right=0, down=0):
    """From a third of the way along an element."""
    page.locator(selector).scroll_into_view_if_needed()
    box, touch = page.locator(selector).bounding_box(), page.context.new_cdp_session(page)
    x, y = box["x"] + box["width"] / 3, box["y"] + box["height"] / 2
    for kind, share in (("Start", 0), ("Move", 0.1), ("Move", 0.5), ("Move", 1), ("End", 1)):
        points = [{"x": x + share * right, "y": y + share * down}] * (kind != "End")
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})


def through_a_helper(program, callers):
    """One line makes every block, for these callers in turn."""
    trace = program.trace()
    stacks = Stacks.of([[Frame("a.py", 5, "buffer"), Frame("a.py", 9, name)] for name in callers])
    return type(trace)(trace.devices, stacks, trace.streams)


@pytest.mark.parametrize("size", [2 * MiB, CUBLAS])
def test_a_pins_entry_selects_its_own_block_and_segment(show, size):
    program = Program()
    program.alloc(1, 512 * MiB)
    program.free(program.alloc(2, 1024 * MiB))
    program.alloc(3, size)
    program.alloc(4, 1030 * MiB)
    trace = through_a_helper(program, ["load_weights", "forward", "log_metrics", "main"])
    page = show(allocsim.replay(trace, capacity="2000MiB").to_html())
    page.get_by_role("button", name="strands").press("Enter")
    assert "log_metrics" in page.inner_text(".stack")
    assert page.evaluate("document.activeElement.id") == "selection"
    assert ": 1 block" in (key := page.inner_text("#segments .key"))
    assert "underlined: 1 segment" in key
    assert "in a segment of 1.00 GiB" in page.inner_text("#segments .about")


def test_a_leaks_entry_selects_its_own_stack(show, load):
    def by(name):
        return [{"filename": "a.py", "line": n, "name": f} for n, f in ((4, "to_gpu"), (9, name))]

    job = Job()
    job.alloc(2048, by("load_table"))
    job.train(8, lambda _: job.alloc(32, by("remember")))
    page = show(allocsim.replay(load(job.snapshot()), gpu="t4").to_html())
    page.get_by_role("button", name="32 MiB: a.py:4").click()
    assert "remember" in page.inner_text(".stack")
    assert ": 8 blocks" in page.inner_text("#segments .key")


def test_the_flame_graph_is_one_tab_stop_and_names_its_frame(show, sample):
    page = show(sample)
    (stop,) = page.locator("#flame button[tabindex='0']").all()
    for key in ("ArrowDown", "ArrowDown", "ArrowUp"):
        stop.press(key)
    assert stop.get_attribute("data-depth") == "1"
    assert stop.get_attribute("title").replace("\n", ": ") == page.inner_text("#flame .about")


def test_the_keyboard_gets_what_a_hover_shows(show, sample):
    page = show(sample)
    assert "requested: " in page.inner_text("#timeline .key")
    seen = set()
    for _ in range(12):
        page.locator("#segments canvas").press("ArrowRight")
        seen.add(page.inner_text("#segments .about").split(", ")[1])
    assert seen > {"in use"}


def test_only_a_plain_click_changes_the_moment(show, sample):
    page = show(sample, **PHONE)
    chart, opening, spot = (
        page.locator("#timeline canvas"),
        shown_moment(page),
        {"x": 120, "y": 150},
    )
    chart.dblclick(position=spot)
    chart.click(position=spot, button="right")
    swipe(page, "#timeline canvas", down=-90)
    swipe(page, "#moment", down=200)
    assert shown_moment(page) == opening


def test_a_sideways_swipe_zooms_the_timeline_and_moves_the_slider(show, sample):
    page = show(sample, **PHONE)
    chart, opening = page.locator("#timeline canvas"), shown_moment(page)
    whole = float(chart.get_attribute("data-to"))
    swipe(page, "#timeline canvas", right=100)
    assert (float(chart.get_attribute("data-to")) < whole, shown_moment(page)) == (True, opening)
    swipe(page, "#moment", right=100)
    assert shown_moment(page) != opening


def test_on_a_phone_an_entry_brings_the_map_into_view(show, sample):
    page = show(sample, **PHONE)
    page.locator("[data-choice]").first.tap()
    bar, drawn = (page.locator(each).bounding_box() for each in ("nav", "#segments canvas"))
    assert bar["y"] + bar["height"] <= drawn["y"] <= 700 - drawn["height"]


def test_a_holders_entry_marks_its_segments(show, sample):
    page = show(sample)
    page.locator("#holders li button").first.click()
    assert "underlined" in page.text_content("#segments .key")


@pytest.mark.parametrize("options", [{}, PHONE], ids=["desk", "phone"])
def test_holding_a_block_leaves_the_map_where_it_is(show, sample, options):
    page = show(sample, **options)
    tops = set()
    for _ in range(15):
        tops.add(page.eval_on_selector("#segments canvas", "each => each.offsetTop"))
        page.locator("#segments canvas").press("ArrowDown")
    assert len(tops) == 1


def test_all_reaches_the_page(command_line, show, tmp_path):
    text = command_line("tune", SAMPLE, "--all", "--html", tmp_path / "out")
    assert (
        show((tmp_path / "out").read_text("utf-8")).text_content(".report").strip() == text.strip()
    )


def test_the_page_holds_no_full_path(tmp_path):
    for rank in ("Jo Doe/a", "Jo Doe/b"):
        (folder := tmp_path / rank).mkdir(parents=True)
        (folder / "rank.csv").write_text("op,id,size\nalloc,a,5")
    (tmp_path / "Jo Doe/bad.csv").write_text("nothing")
    table = (
        "| 0 T4 On | 0000:00:04.0 Off |\n| 5MiB / 9MiB |\n| 0 N/A N/A 1 C /home/jo/python 5MiB |"
    )
    pages = allocsim.tune(f"{tmp_path}/**/*.csv").to_html() + allocsim.explain(table).to_html()
    assert [part for part in (tmp_path.name, "Jo Doe", "/home/jo") if part in pages] == []


def test_allocsims_own_lines_are_never_blamed():
    own = Frame("/env/allocsim/_inject/estimate/job.py", 3, "train")
    stacks = Stacks.of([[torchs := Frame("/env/torch/optim/adam.py", 7, "step"), own]])
    assert (stacks.site(1), stacks.without_plumbing(1)) == (torchs, [torchs])


def test_each_gpus_ledger_and_holders_name_their_gpu(show):
    trace = allocsim.load(SAMPLE)
    (first,) = trace.devices
    second = replace(first, device=3, requests=first.requests[:500], recording=None)
    both = replace(trace, devices=(first, second))
    page = show(render(allocsim.explain(both), everything=True))
    assert "Who holds it on GPU 0" in page.text_content("#holders h2")
    assert "GPU 3" in page.text_content("section.answer:has(.waterfall) h2")
    assert page.locator("h2", has_text="GPU 3: Live memory").count() == 1
