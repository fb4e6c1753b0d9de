// A ledger as a waterfall.

function drawWaterfall(table) {
  let reached = 0;
  let within = 0; // The details of a line lie along that line's own bar.
  const spans = [...table.rows].map((row) => {
    const bytes = Number(row.dataset.bytes);
    if (row.classList.contains("detail")) return [within, (within += bytes)];
    const start = (within = row.classList.contains("sum") ? 0 : reached);
    reached = start + bytes;
    return [Math.max(Math.min(start, reached), 0), Math.max(start, reached)];
  });
  const scale = Math.max(...spans.flat(), 1) / 100;
  spans.forEach(([start, end], i) => {
    const row = table.rows[i];
    row.classList.toggle("nothing", row.dataset.bytes === "0");
    const style = { marginLeft: `min(${start / scale}%, 100% - 2px)`, width: `${(end - start) / scale}%` };
    Object.assign(row.querySelector(".bar").style, style);
  });
}

function ledgerView(section, replay, state) {
  const table = section.querySelector("table");
  const roughText = (bytes) =>
    bytes >= GiB ? `~${(bytes / GiB).toFixed(1)} GiB` : `~${WHOLE.format(bytes / MiB)} MiB`;
  return () => {
    let sum = 0;
    for (const row of table.rows) {
      if (row.classList.contains("detail")) continue;
      const isSum = row.classList.contains("sum");
      // The context is the same at every moment.
      const bytes = isSum ? sum : (replay.lines[row.dataset.line]?.[state.moment] ?? Number(row.dataset.bytes));
      sum += isSum ? 0 : bytes;
      row.dataset.bytes = bytes;
      const isEstimate = row.classList.contains("estimate");
      row.querySelector(".number").textContent = isEstimate ? roughText(bytes) : bytes ? sizeText(bytes) : "0";
    }
    drawWaterfall(table);
  };
}
