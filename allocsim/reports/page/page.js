// Unpacks the data, and keeps all parts of the page at the same moment and selection.

const VIEWS = {
  holders: holdersView,
  timeline: timelineView,
  selection: selectionView,
  segments: segmentsView,
  ledger: ledgerView,
  flame: flameView,
};

function all(selector) {
  return [...document.querySelectorAll(selector)];
}

function onClick(selector, act) {
  for (const each of all(selector)) each.addEventListener("click", (event) => act(each, event));
}

async function unpacked(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length).map((_, i) => letters.charCodeAt(i));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Unlike navigator.clipboard, this also works inside a notebook's frame.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function explore(data) {
  const marks = all(".mark").map((button) => ({
    button,
    name: button.textContent,
    moment: Number(button.dataset.moment),
    isOom: button.classList.contains("oom"),
  }));
  const [replay, slider] = [new Replay(data, marks), document.getElementById("moment")];
  const state = { moment: marks[0].moment, site: null, stack: null, block: null, blocks: null };
  const sections = Object.keys(VIEWS).map((id) => document.getElementById(id));
  const updates = sections.filter((each) => !each.hidden).map((each) => VIEWS[each.id](each, replay, state, choose));

  // A new site lets go of the old one's stack and blocks.
  function choose(change) {
    Object.assign(state, "site" in change ? { stack: null, block: null, blocks: null } : {}, change);
    const words = replay.describe(state.moment);
    slider.value = state.moment;
    slider.setAttribute("aria-valuetext", words);
    document.getElementById("happening").textContent = words;
    for (const label of all(".when")) label.textContent = `at ${replay.nameOf(state.moment)}`;
    for (const mark of marks) mark.button.setAttribute("aria-pressed", mark.moment === state.moment);
    for (const update of updates) update();
  }

  // A touch moves the slider at once, even if it then turns out to scroll the page.
  let [beforeTouch, isScrolling] = [state.moment, false];
  slider.addEventListener("pointerdown", () => ([beforeTouch, isScrolling] = [state.moment, false]));
  slider.addEventListener("touchend", () => setTimeout(() => (isScrolling = false)));
  slider.addEventListener("pointercancel", () => ((isScrolling = true), choose({ moment: beforeTouch })));
  slider.addEventListener("input", () => choose({ moment: isScrolling ? beforeTouch : slider.valueAsNumber }));
  onClick("[data-step]", ({ dataset }) => choose({ moment: clamp(state.moment + Number(dataset.step), 0, replay.length - 1) }));
  onClick(".mark", ({ dataset }) => choose({ moment: Number(dataset.moment) }));
  onClick("[data-choice]", ({ dataset }, event) => {
    choose(JSON.parse(dataset.choice));
    // The stack is beside the map, or below it on a phone.
    (document.querySelector("#segments:not([hidden])") ?? document.getElementById("selection")).scrollIntoView();
    focusStack(event);
  });
  addEventListener("keydown", (event) => event.key === "Escape" && choose({ site: null }));
  addEventListener("resize", () => choose({}));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => choose({}));
  choose({});
}

async function start() {
  all(".waterfall").forEach(drawWaterfall);
  onClick(".copy", copy);
  const data = document.getElementById("data");
  if (data) explore(await unpacked(data.textContent));
  document.body.dataset.drawn = Math.round(performance.now());
}

start();
