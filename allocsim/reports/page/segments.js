// A map of reserved memory: the segments flow through the rows as words do through lines.

const KINDS = [
  ["requested", "in use"],
  ["awaiting_streams", "awaiting streams"],
  ["stranded", "stranded"],
  ["held_by_pools", "held by a pool"],
  ["releasable", "releasable"],
];

// The segments at a moment, the largest first, each with its pieces by address.
function segmentsAt(replay, moment) {
  const { order, segment, size } = replay.pieces;
  const segments = new Map();
  for (const piece of replay.rowsAt(replay.pieces, moment).sort((a, b) => order[a] - order[b])) {
    const start = order[piece] - segment[piece];
    if (!segments.has(start)) segments.set(start, { size: 0, pieces: [] });
    segments.get(start).size += size[piece];
    segments.get(start).pieces.push(piece);
  }
  return [...segments.values()].sort((a, b) => b.size - a.size);
}

// Each piece's place along one line of bytes.
function placeAlongLine(segments, pieces, gap) {
  let start = -gap;
  return segments.flatMap((segment) => {
    start += gap;
    return segment.pieces.map((piece) => {
      const [size, kind, block, home] = ["size", "kind", "block", "home"].map((column) => pieces[column][piece]);
      return { piece, start, end: (start += size), size, kind, block, home, segment };
    });
  });
}

function segmentsView(section, replay, state, choose) {
  const [canvas, key, about, rowsChoice] = ["canvas", ".key", ".about", "select"].map((name) => section.querySelector(name));
  const peak = replay.reserved.reduce((a, b) => Math.max(a, b), 1);
  let [places, rowBytes, rowHeight, width] = [[], 1, 1, 1];
  let pointedPiece = null; // It may be free, and then the page's state has no name for it.

  function isSelected({ block }) {
    if (block < 0) return false;
    if (state.blocks) return state.blocks.includes(block);
    return replay.siteOf(block) === state.site && (state.stack === null || replay.blocks.stack[block] === state.stack);
  }

  function draw() {
    const [rows, segments] = [Number(rowsChoice.value), segmentsAt(replay, state.moment)];
    [width, rowHeight] = [canvas.clientWidth, rowsChoice.selectedIndex ? 12 : 20];
    const gap = Math.min((4 * peak) / (rows * width), (0.12 * peak) / segments.length);
    places = placeAlongLine(segments, replay.pieces, gap);
    // The scale is the peak's, so that the map grows and shrinks with the moment.
    rowBytes = (peak + gap * segments.length) / rows;
    canvas.style.height = `${rows * rowHeight}px`;
    const pen = freshPen(canvas);

    function paint(place, fill, leastWidth, top = 0, height = rowHeight - 3) {
      pen.fillStyle = fill;
      for (let row = Math.floor(place.start / rowBytes); row * rowBytes < place.end; row++) {
        const from = Math.max(place.start - row * rowBytes, 0) / rowBytes;
        const to = Math.min(place.end - row * rowBytes, rowBytes) / rowBytes;
        pen.fillRect(from * width, row * rowHeight + top, Math.max((to - from) * width, leastWidth), height);
      }
    }
    const colours = KINDS.map(([name]) => colour(name));
    const [neighbour, chosen, held] = ["neighbour", "chosen", "ink"].map(colour);
    for (const place of places) if (place.kind !== IN_USE) paint(place, colours[place.kind], 0);
    // Blocks in use go on top, so that one which pins a large segment shows however small it is.
    places.forEach((place, i) => {
      const pins = place.segment.size > (20 * rowBytes) / width;
      if (place.kind === IN_USE) paint(place, i % 2 ? neighbour : colours[IN_USE], pins ? 1.5 : 0);
    });
    const selected = places.filter(isSelected);
    for (const place of selected) paint(place, place.block === state.block ? held : chosen, 2);
    const current = places.find((place) => (state.block === null ? place.piece === pointedPiece && place.block < 0 : place.block === state.block));
    const marked = new Set((current && !state.blocks ? [current] : selected).map((place) => place.segment));
    for (const place of places) if (marked.has(place.segment)) paint(place, chosen, 0, rowHeight - 3, 2);
    if (current?.block < 0) paint(current, held, 2, rowHeight - 4, 3);
    about.textContent = current ? `${tipFor(current).map((line) => line.textContent).filter(Boolean).join(", ")}.` : "";

    const totals = KINDS.map(() => 0);
    for (const place of places) totals[place.kind] += place.size;
    const entries = KINDS.map(([name, words], kind) => totals[kind] && keyEntry(words, name));
    key.replaceChildren(...entries.filter(Boolean));
    if (selected.length) key.append(keyEntry(`${replay.sites[state.site]}: ${countText(selected.length, "block")}`, "chosen"));
    if (selected.some((place) => place.block === state.block)) key.append(keyEntry("the block that is held", "ink"));
    if (marked.size) key.append(element("span", `underlined: ${countText(marked.size, "segment")}`));
    const omitted = totals.reduce((rest, size) => rest - size, replay.reserved[state.moment]);
    if (omitted > 0) key.append(element("span", `${sizeText(omitted)} in small blocks is left out`));
    canvas.dataset.bytes = totals;
  }

  function placeAt(event) {
    const position = (Math.floor(event.offsetY / rowHeight) + event.offsetX / width) * rowBytes;
    const reach = ((event.pointerType === "touch" ? 8 : 2) * rowBytes) / width;
    const last = bisect(places.length, (i) => places[i].start > position) - 1;
    const isTinyAndNear = (place) => place?.kind === IN_USE && place.size < reach && Math.abs(place.start - position) < reach;
    const under = position <= places[last]?.end + reach / 2 ? places[last] : undefined;
    return [last, last - 1, last + 1].map((i) => places[i]).find(isTinyAndNear) ?? under;
  }

  function tipFor(place) {
    return [
      element("strong", `${sizeText(place.size)}, ${KINDS[place.kind][1]}`),
      element("span", place.block >= 0 ? replay.sites[replay.siteOf(place.block)] : ""),
      element("span", `in a segment of ${sizeText(place.segment.size)} ${replay.pieces.homes[place.home]}`, "quiet"),
    ];
  }

  function hold(place) {
    pointedPiece = place?.piece ?? null;
    choose(place?.block >= 0 ? { block: place.block, site: replay.siteOf(place.block) } : { site: null });
  }

  canvas.addEventListener("pointermove", (event) => showTip(placeAt(event) && tipFor(placeAt(event)), event));
  canvas.addEventListener("pointerleave", () => showTip(null));
  canvas.addEventListener("click", (event) => hold(placeAt(event)));
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: 10, ArrowUp: -10 }[event.key];
    if (!step) return;
    event.preventDefault();
    const now = places.findIndex((place) => (state.block === null ? place.piece === pointedPiece : place.block === state.block));
    hold(now < 0 ? (places.find((place) => place.block >= 0) ?? places[0]) : places[clamp(now + step, 0, places.length - 1)]);
  });
  addEventListener("keydown", (event) => event.key === "Escape" && (pointedPiece = null));
  rowsChoice.addEventListener("change", draw);
  return draw;
}
