// Memory over time, stacked. It chooses the moment.

const SITES_IN_CHART = 7;
const reachOf = (event) => ({ pen: 14, touch: 22 })[event.pointerType] ?? 10; // In pixels.

// The layers for each way of splitting memory, from the bottom up.
const SPLITS = {
  line: (replay) => Object.entries(replay.lines).map(([name, sizes]) => ({ name, sizes, colour: name })),
  part: (replay) => withIdle(replay, replay.parts, (block) => replay.blocks.part[block]),
  site(replay) {
    // A site counts by what it holds on average, and at the moment that matters most.
    const weights = replay.sites.map(() => 0);
    const { size, length } = replay.blocks;
    size.forEach((bytes, block) => (weights[replay.siteOf(block)] += (bytes * length[block]) / replay.length));
    for (const group of replay.groupsAt(replay.marks[0].moment, (block) => replay.siteOf(block))) {
      weights[group.key] += group.size;
    }
    const leaders = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, SITES_IN_CHART);
    const names = [...leaders.map((site) => replay.sites[site]), "other lines"];
    return withIdle(replay, names, (block) => (leaders.indexOf(replay.siteOf(block)) + names.length) % names.length);
  },
};

function withIdle(replay, names, groupOf) {
  const layers = replay.series(names.length, groupOf).map((sizes, i) => ({ name: names[i], sizes, colour: `group${i}` }));
  const sizes = replay.committed.map((bytes, i) => bytes - replay.lines.requested[i]);
  return [...layers, { name: "not in a tensor", sizes, colour: "releasable" }];
}

// Round numbers from `from` to `to`, about so many.
function ticks(from, to, count) {
  const power = 10 ** Math.floor(Math.log10((to - from) / count));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= (to - from) / count) * power, 1);
  const first = Math.ceil(Math.max(from, 0) / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
}

function timelineView(section, replay, state, choose) {
  const [canvas, key, split] = ["canvas", ".key", "select"].map((name) => section.querySelector(name));
  const { events, committed, allocated, marks, capacity } = replay;
  const highest = committed.reduce((a, b) => Math.max(a, b), 1);
  // A capacity far above would flatten everything else.
  const showsCapacity = capacity !== null && capacity < 2.5 * highest;
  const ceiling = 1.04 * Math.max(highest, showsCapacity ? capacity : 0);
  const [unit, unitName] = ceiling >= 3 * GiB ? [GiB, "GiB"] : ceiling >= 3 * MiB ? [MiB, "MiB"] : [1024, "KiB"];
  const whole = [events[0], events.at(-1) + Math.max((events.at(-1) - events[0]) / 100, 1)];
  const margin = { left: 62, top: 16 * marks.length + 4, bottom: 20 };
  let [view, layers, hovered, drag] = [whole, [], null, null];
  let [hasZoomed, beforeClick] = [false, state.moment];

  const width = () => canvas.clientWidth - margin.left;
  const xOf = (event) => margin.left + ((event - view[0]) / (view[1] - view[0])) * width();
  const eventAt = (x) => view[0] + ((x - margin.left) / width()) * (view[1] - view[0]);
  const momentAt = (x) => Math.max(bisect(events.length, (i) => events[i] > eventAt(x)) - 1, 0);

  // A column of pixels stands for its fullest moment, so that no peak is lost.
  function fullestIn(x, amounts = allocated) {
    let fullest = momentAt(x);
    for (let i = fullest, last = momentAt(x + 1); i <= last; i++) if (amounts[i] > amounts[fullest]) fullest = i;
    return fullest;
  }

  function pointedAt(event) {
    const distance = (mark) => Math.abs(xOf(events[mark.moment]) - event.offsetX);
    const nearest = marks.reduce((a, b) => (distance(b) < distance(a) - 1 ? b : a));
    return distance(nearest) <= reachOf(event) ? nearest.moment : fullestIn(event.offsetX);
  }

  function draw() {
    const pen = freshPen(canvas);
    const [right, bottom] = [canvas.clientWidth, canvas.clientHeight - margin.bottom];
    const yOf = (bytes) => bottom - (bytes / ceiling) * (bottom - margin.top);
    const box = (name, x, y, w, h) => ((pen.fillStyle = colour(name)), pen.fillRect(x, y, w, h));
    const write = (name, text, x, y, textAlign) => Object.assign(pen, { fillStyle: colour(name), textAlign }).fillText(text, x, y);

    for (const tick of ticks(0, ceiling / unit, 5)) {
      box("rule", margin.left, yOf(tick * unit), width(), 1);
      write("quiet", `${WHOLE.format(tick)} ${unitName}`, margin.left - 6, yOf(tick * unit) + 4, "right");
    }
    write("quiet", "event", 0, bottom + 16, "left");
    for (const tick of ticks(...view, width() / 110).filter((each) => xOf(each) < right - 24)) {
      write("quiet", WHOLE.format(tick), xOf(tick), bottom + 16, "center");
    }

    const columns = Array.from({ length: width() }, (_, i) => margin.left + i);
    const [moments, tops] = [columns.map((x) => fullestIn(x)), columns.map(() => 0)];
    for (const layer of layers) {
      pen.fillStyle = colour(layer.colour);
      columns.forEach((x, i) => {
        const from = yOf(tops[i]);
        pen.fillRect(x, from, 1, yOf((tops[i] += layer.sizes[moments[i]])) - from);
      });
    }
    pen.fillStyle = colour("sum");
    for (const x of columns) pen.fillRect(x, yOf(committed[fullestIn(x, committed)]), 1, 1);
    if (showsCapacity) {
      for (let x = margin.left; x < right; x += 10) box("ink", x, yOf(capacity), 6, 1);
    }

    const isInView = (moment) => moment !== null && view[0] <= events[moment] && events[moment] <= view[1];
    // The names all run one way, each above the marks that it passes.
    const named = marks.filter((mark) => isInView(mark.moment)).sort((a, b) => a.moment - b.moment);
    const runLeft = xOf(events[named.at(-1)?.moment]) > right / 2;
    (runLeft ? named.reverse() : named).forEach((mark, row) => {
      const [x, y, name] = [xOf(events[mark.moment]), 16 * row + 12, mark.isOom ? "bad" : "ink"];
      const length = pen.measureText(mark.name).width;
      box(name, x - 0.5, y - 9, 1, yOf(allocated[mark.moment]) - y + 9);
      write(name, mark.name, clamp(runLeft && x > length + 5 ? x - length - 5 : x + 5, 0, right - length), y, "left");
    });
    if (isInView(hovered)) box("quiet", xOf(events[hovered]) - 0.5, margin.top, 1, bottom - margin.top);
    if (isInView(state.moment)) box("chosen", xOf(events[state.moment]) - 1, margin.top, 2, bottom - margin.top + 5);
    if (drag?.isZoom) box("shade", drag.from, margin.top, drag.to - drag.from, bottom - margin.top);
    Object.assign(canvas.dataset, { from: view[0], to: view[1] });
  }

  function showView(from, span) {
    span = clamp(span, Math.min(8, whole[1] - whole[0]), whole[1] - whole[0]);
    from = clamp(from, whole[0], whole[1] - span);
    view = [from, from + span];
    draw();
  }

  function changeSplit() {
    layers = SPLITS[split.value](replay).filter((layer) => layer.sizes.some(Boolean));
    writeKey();
    draw();
  }

  function entriesAt(moment) {
    return layers.map((layer) => keyEntry(`${layer.name}: ${sizeText(layer.sizes[moment])}`, layer.colour));
  }

  function writeKey() {
    key.replaceChildren(...entriesAt(state.moment));
    const where = showsCapacity ? "dashed" : "far above";
    if (capacity !== null) key.append(element("span", `capacity ${sizeText(capacity)}, ${where}`));
    if (split.value === "part") key.append(element("span", "Parts are inferred from the call stacks."));
  }

  function tipFor(moment) {
    return [element("strong", `At ${replay.nameOf(moment)}`), ...entriesAt(moment).reverse()];
  }

  canvas.addEventListener("pointerdown", (event) => {
    hasZoomed = false;
    if (event.button) return;
    drag = { from: event.offsetX, to: event.offsetX, isZoom: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (drag) Object.assign(drag, { to: event.offsetX, isZoom: Math.abs(event.offsetX - drag.from) > reachOf(event) });
    hovered = pointedAt(event);
    showTip(tipFor(hovered), event);
    draw();
  });
  canvas.addEventListener("pointerup", () => {
    const range = drag?.isZoom && [drag.from, drag.to].map(eventAt);
    [drag, hasZoomed] = [null, Boolean(range)];
    if (range) showView(Math.min(...range), Math.abs(range[1] - range[0]));
  });
  canvas.addEventListener("click", (event) => {
    document.getElementById("moment").focus({ preventScroll: true });
    if (event.detail < 2) beforeClick = state.moment;
    if (!hasZoomed) choose({ moment: pointedAt(event) });
  });
  canvas.addEventListener("pointerleave", () => {
    [hovered, drag] = [null, null];
    showTip(null);
    draw();
  });
  canvas.addEventListener("dblclick", () => {
    choose({ moment: beforeClick });
    showView(-Infinity, Infinity);
  });
  split.addEventListener("change", changeSplit);
  for (const button of section.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", () => {
      const span = (view[1] - view[0]) * button.dataset.zoom;
      showView(events[state.moment] - span / 2, span);
    });
  }
  changeSplit();

  return () => {
    writeKey();
    const [event, span] = [events[state.moment], view[1] - view[0]];
    showView(event < view[0] || event > view[1] ? event - span / 2 : view[0], span);
  };
}
