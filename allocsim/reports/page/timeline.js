// The ledger's lines over time, stacked.

const STRETCHES_IN_VIEW = 700;

function runningSum(differences) {
  let sum = 0;
  return Float64Array.from(differences, (step) => (sum += step));
}

// The points to draw between two events. Where they are many, each stretch keeps its extremes.
function pointsInView(events, top, live, [from, to]) {
  const first = Math.max(events.findLastIndex((event) => event <= from), 0);
  const beyond = events.findIndex((event) => event >= to);
  const last = beyond < 0 ? events.length - 1 : beyond;
  const width = Math.ceil((last - first + 1) / STRETCHES_IN_VIEW);
  const points = new Set([first, last]);
  for (let start = first; start <= last; start += width) {
    let [fullest, most, least] = [start, start, start];
    for (let i = start; i < Math.min(start + width, last + 1); i++) {
      if (top[i] > top[fullest]) fullest = i;
      if (live[i] > live[most]) most = i;
      if (live[i] < live[least]) least = i;
    }
    points.add(fullest).add(most).add(least);
  }
  return [...points].sort((a, b) => a - b);
}

async function drawTimeline(plot, timeline) {
  const events = runningSum(timeline.events);
  const names = Object.keys(timeline.lines);
  const sizes = names.map((name) => runningSum(timeline.lines[name]).map((n) => n * timeline.unit));
  const tops = [];
  sizes.forEach((line, n) => tops.push(line.map((size, i) => size + (n ? tops[n - 1][i] : 0))));
  const top = tops.at(-1) ?? events.map(() => 0);
  const live = tops[names.indexOf("rounding")] ?? tops[0] ?? top;
  const highest = top.reduce((a, b) => Math.max(a, b), 1);
  // A capacity far above would flatten everything else.
  const showsCapacity = timeline.capacity !== null && timeline.capacity < 2.5 * highest;
  const ceiling = Math.max(highest, showsCapacity ? timeline.capacity : 0);
  const [unit, unitName] = ceiling >= 2 * GiB ? [GiB, "GiB"] : [MiB, "MiB"];
  const whole = [events[0], events.at(-1) + Math.max((events.at(-1) - events[0]) / 100, 1)];

  const key = document.getElementById("timeline-key");
  names.forEach((name) => addToKey(key, name, name));
  if (timeline.capacity !== null && !showsCapacity) {
    key.append(element("span", `capacity: ${sizeText(timeline.capacity)}, far above`));
  }

  function marks() {
    const rule = (place, name, dash) => ({ type: "line", ...place, line: { color: colour(name), width: 1.5, dash } });
    const label = (place, text, name) => ({ ...place, text, showarrow: false, font: { color: colour(name) } });
    const [shapes, annotations] = [[], []];
    if (showsCapacity) {
      const y = timeline.capacity / unit;
      shapes.push(rule({ xref: "paper", x0: 0, x1: 1, y0: y, y1: y }, "ink", "dash"));
      const place = { xref: "paper", x: 0, y, xanchor: "left", yanchor: "bottom" };
      annotations.push(label(place, `capacity ${sizeText(timeline.capacity)}`, "ink"));
    }
    if (!timeline.oom) {
      const x = events[timeline.peak];
      const xanchor = x > (whole[0] + whole[1]) / 2 ? "right" : "left";
      const place = { x, y: top[timeline.peak] / unit, xanchor, yanchor: "top" };
      annotations.push(label(place, `peak ${sizeText(top[timeline.peak])}`, "ink"));
    } else {
      const x = timeline.oom.event;
      shapes.push(rule({ yref: "paper", y0: 0, y1: 1, x0: x, x1: x }, "bad", "solid"));
      const xanchor = x > (whole[0] + whole[1]) / 2 ? "right" : "left";
      const place = { yref: "paper", y: 1, x, xanchor, yanchor: "top" };
      annotations.push(label(place, `OOM, asking for ${sizeText(timeline.oom.requested)}`, "bad"));
    }
    return { shapes, annotations };
  }

  let view = whole;
  function draw() {
    const points = pointsInView(events, top, live, view);
    const x = points.map((i) => events[i]);
    const traces = names.map((name, n) => ({
      name,
      x,
      y: points.map((i) => tops[n][i] / unit),
      text: points.map((i) => sizeText(sizes[n][i])),
      mode: "lines",
      fill: n ? "tonexty" : "tozeroy",
      fillcolor: colour(name),
      line: { shape: "hv", width: 0, simplify: false },
      hovertemplate: `${name}: %{text}<extra></extra>`,
    }));
    // A peak that lasts one event is too thin to show as an area.
    const outline = (sizes, name) => ({
      x,
      y: points.map((i) => sizes[i] / unit),
      mode: "lines",
      line: { shape: "hv", width: 1, color: colour(name), simplify: false },
      hoverinfo: "skip",
    });
    traces.push(outline(live, "requested"), outline(top, "sum"));
    const axis = { gridcolor: colour("rule"), zeroline: false, automargin: true };
    const layout = {
      ...marks(),
      margin: { l: 0, r: 4, t: 4, b: 0 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: "system-ui, sans-serif", color: colour("quiet") },
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: { bgcolor: colour("card"), font: { color: colour("ink") } },
      xaxis: { ...axis, range: [...view], title: { text: "event" }, showgrid: false, hoverformat: ",d" },
      yaxis: { ...axis, range: [0, (1.14 * ceiling) / unit], ticksuffix: ` ${unitName}`, fixedrange: true },
    };
    return Plotly.react(plot, traces, layout, { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false });
  }

  await draw();
  plot.on("plotly_relayout", (change) => {
    if (change["xaxis.autorange"]) view = whole;
    else if ("xaxis.range[0]" in change) view = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    else return;
    draw();
  });
  onThemeChange(draw);
}
