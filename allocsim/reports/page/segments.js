// A map of reserved memory: the segments flow through the rows as words do through lines.

const KINDS = [
  ["requested", "in use"],
  ["awaiting_streams", "awaiting streams"],
  ["stranded", "stranded"],
  ["held_by_pools", "held by a pool"],
  ["releasable", "releasable"],
];

// Each piece's place along one line of bytes, and its segment.
function placed(map, gap) {
  const [starts, segments, totals] = [[], [], []];
  let [position, piece] = [0, 0];
  map.counts.forEach((count, segment) => {
    const from = position;
    for (const end = Math.min(piece + count, map.sizes.length); piece < end; piece++) {
      starts.push(position);
      segments.push(segment);
      position += map.sizes[piece];
    }
    totals.push(position - from);
    position += gap;
  });
  return { starts, segments, totals, length: position };
}

function describe(map, stacks, piece, line) {
  const segment = line.segments[piece];
  const pool = map.pools[segment] ? `, in private pool ${map.pools[segment]}` : "";
  const lines = [
    element("strong", `${sizeText(map.sizes[piece])}, ${KINDS[map.kinds[piece]][1]}`),
    element("div", `in a segment of ${sizeText(line.totals[segment])} on stream ${map.streams[segment]}${pool}`, "quiet"),
  ];
  const frames = stacks[map.stacks[piece]]?.frames ?? [];
  if (map.kinds[piece] < 2 && !frames.length) lines.push(element("div", "no call stack", "frame"));
  return lines.concat(frames.map(([name, place, isOwn]) => element("div", `${place} in ${name}`, isOwn ? "frame own" : "frame")));
}

function showTip(lines, event) {
  const tip = document.getElementById("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines);
  tip.style.left = "0";
  const below = event.clientY + 16 + tip.offsetHeight < innerHeight;
  tip.style.top = `${below ? event.clientY + 16 : Math.max(event.clientY - 12 - tip.offsetHeight, 0)}px`;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 4)}px`;
}

function drawSegments(section, map, stacks) {
  const [canvas, key, rowsChoice] = ["canvas", ".key", "select"].map((name) => section.querySelector(name));
  const reserved = map.sizes.reduce((a, b) => a + b, 0);
  KINDS.forEach(([name, words], kind) => map.kinds.includes(kind) && addToKey(key, name, words));
  if (map.omitted) key.append(element("span", `${sizeText(map.omitted)} in small blocks is left out`));
  let line, rowBytes, rowHeight, width;

  function draw() {
    const rows = Number(rowsChoice.value);
    width = canvas.clientWidth;
    rowHeight = rows > 16 ? 12 : 20;
    const gap = Math.min((4 * reserved) / (rows * width), (0.12 * reserved) / map.counts.length);
    line = placed(map, gap);
    rowBytes = line.length / rows;
    canvas.style.height = `${rows * rowHeight}px`;
    [canvas.width, canvas.height] = [width * devicePixelRatio, rows * rowHeight * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const [colours, otherSite] = [KINDS.map(([name]) => colour(name)), colour("other_site")];

    function paint(piece, fill, leastWidth) {
      pen.fillStyle = fill;
      const end = line.starts[piece] + map.sizes[piece];
      for (let row = Math.floor(line.starts[piece] / rowBytes); row * rowBytes < end; row++) {
        const from = Math.max(line.starts[piece] - row * rowBytes, 0) / rowBytes;
        const to = Math.min(end - row * rowBytes, rowBytes) / rowBytes;
        pen.fillRect(from * width, row * rowHeight, Math.max((to - from) * width, leastWidth), rowHeight - 3);
      }
    }
    map.kinds.forEach((kind, piece) => kind >= 2 && paint(piece, colours[kind], 0));
    // Blocks in use go on top, so that one which pins a large segment shows however small it is.
    map.kinds.forEach((kind, piece) => {
      const isOdd = kind === 0 && piece % 2 === 1;
      const pins = line.totals[line.segments[piece]] > (20 * rowBytes) / width;
      if (kind < 2) paint(piece, isOdd ? otherSite : colours[kind], pins ? 1.5 : 0);
    });
  }

  function pieceAt(event) {
    const position = (Math.floor(event.offsetY / rowHeight) + event.offsetX / width) * rowBytes;
    const reach = (2 * rowBytes) / width;
    const last = line.starts.findLastIndex((start) => start <= position);
    const end = (piece) => line.starts[piece] + map.sizes[piece];
    const isTinyAndNear = (piece) =>
      map.kinds[piece] < 2 && map.sizes[piece] < reach && Math.abs(line.starts[piece] - position) < reach;
    return [last, last - 1, last + 1].find(isTinyAndNear) ?? (position <= end(last) + reach / 2 ? last : undefined);
  }

  function point(event) {
    const piece = pieceAt(event);
    showTip(piece === undefined ? null : describe(map, stacks, piece, line), event);
  }

  canvas.addEventListener("mousemove", point);
  canvas.addEventListener("mouseleave", () => showTip(null));
  rowsChoice.addEventListener("change", draw);
  addEventListener("resize", draw);
  onThemeChange(draw);
  draw();
}
