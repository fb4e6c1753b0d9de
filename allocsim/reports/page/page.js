// Unpacks the data and starts the drawings. A trace's text is only ever set as textContent.

const MiB = 2 ** 20;
const GiB = 2 ** 30;

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Made once, as making one is slow.
const DECIMALS = [0, 1, 2].map((maximumFractionDigits) => new Intl.NumberFormat("en", { maximumFractionDigits }));

function sizeText(bytes) {
  const [unit, name, digits] = bytes >= GiB ? [GiB, "GiB", 2] : bytes >= MiB ? [MiB, "MiB", 1] : [1, "B", 0];
  return `${DECIMALS[digits].format(bytes / unit)} ${name}`;
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function addToKey(key, line, words) {
  const [entry, swatch] = [element("span", words), element("i", "")];
  swatch.style.background = `var(--${line})`;
  entry.prepend(swatch);
  key.append(entry);
}

function onThemeChange(redraw) {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
}

async function unpacked(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function start(nonce) {
  const data = JSON.parse(await unpacked("data"));
  document.querySelectorAll(".map").forEach((section, i) => drawSegments(section, data.maps[i], data.stacks));
  if (data.timeline) {
    document.head.append(Object.assign(element("script", await unpacked("charts")), { nonce }));
    await drawTimeline(document.getElementById("timeline"), data.timeline);
  }
  document.body.dataset.drawn = Math.round(performance.now());
}

start(document.currentScript.nonce);
