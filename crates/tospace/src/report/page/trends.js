// The monitor's page: what grows, and charts over time.

import { count, counted, h, notes, palette, signed, size, styled, swatch, table, withTip } from "./draw.js";

/** Each chart's title, and the kinds of figure in it. @type {[string, string[]][]} */
const CHARTS = [
  ["Totals", ["total", "live"]],
  ["Resident, by category", ["category"]],
  ["Malloc", ["malloc"]],
  ["Live heap, by owner", ["owner"]],
  ["Live heap, by type", ["type"]],
  ["Off the heap, by owner", ["off-heap-owner"]],
];

/** `1:02:03`. @param {number} seconds */
function clock(seconds) {
  const whole = Math.round(seconds);
  return [Math.floor(whole / 3600), ...[Math.floor(whole / 60) % 60, whole % 60].map((part) => String(part).padStart(2, "0"))].join(":");
}

/** @param {string} tag @param {Record<string, string>} attributes */
function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  return element;
}

/** Lines through the lowest samples, each with a band up to the highest. @param {Series[]} series @param {number} seconds */
function chart(series, seconds) {
  const hue = palette();
  const highest = Math.max(1024, ...series.flatMap((it) => it.points.map((point) => point.high)));
  const step = 2 ** Math.ceil(Math.log2(highest / 6));
  const top = step * Math.ceil(highest / step);
  const plot = shape("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" });
  for (const { name, points } of series) {
    const [lows, highs] = /** @type {const} */ (["low", "high"]).map((end) => points.map((it) => `${it.seconds / seconds},${1 - it[end] / top}`));
    const style = `--hue: ${hue(name)}`;
    plot.append(shape("polygon", { points: [...lows, ...highs.toReversed()].join(" "), style }), shape("polyline", { points: lows.join(" "), style }));
  }
  const levels = Array.from({ length: top / step + 1 }, (_, index) => styled(h("div.level", h("small", size(index * step))), { bottom: `${(100 * index * step) / top}%` }));
  const area = h("div.plot", ...levels, plot);
  area.onpointermove = (event) => {
    const box = area.getBoundingClientRect();
    const time = (seconds * (event.clientX - box.left)) / box.width;
    const nearest = (/** @type {Series} */ it) => it.points.reduce((a, b) => (Math.abs(b.seconds - time) < Math.abs(a.seconds - time) ? b : a));
    withTip(h("div"), [clock(time), ...series.map((it) => `${size(nearest(it).low)} ${it.name}`)]).onpointermove?.(event);
  };
  area.onpointerleave = withTip(h("div"), []).onpointerleave;
  const times = h("div.times", ...[0, 1, 2, 3, 4].map((quarter) => h("small", clock((seconds * quarter) / 4))));
  return h("div.chart", area, times, h("div.legend", ...series.map((it) => h("span", swatch(hue(it.name)), h("code", it.name)))));
}

/** @param {Trends} trends */
export function trendSections({ growing, samples, heapSamples, seconds, series = [], notes: texts }) {
  const end = Math.max(1, seconds, ...series.flatMap((it) => it.points.map((point) => point.seconds)));
  const isGrowing = (/** @type {Series} */ it) => growing.slice(0, 8).some(({ name, kind }) => name === it.name && kind === it.kind);
  // They differ in size, so each is drawn from its own lowest.
  const rises = series.filter(isGrowing).map((it) => {
    const base = Math.min(...it.points.map((point) => point.low));
    return { ...it, points: it.points.map((point) => ({ ...point, low: point.low - base, high: point.high - base })) };
  });
  const rows = table(["Name", "Kind", ">Per hour", ">Now", ">Over"], growing, (it) => [h("code", it.name), it.kind, signed(it.bytesPerHour), size(it.bytes), clock(it.seconds)], 8);
  const lead = h("p", `${counted(samples, "sample")} in ${clock(seconds)}`, heapSamples > 0 && `, ${count(heapSamples)} with the live heap`, ".");
  const verdict = growing.length ? [rows, chart(rises, end)] : [h(texts.length ? "p.verdict" : "p.verdict.good", "No steady growth was found.")];
  const charts = CHARTS.map(([title, kinds]) => {
    const chosen = series.filter((it) => kinds.includes(it.kind));
    return chosen.length > 0 && h("section", h("h2", title), chart(chosen, end));
  });
  return [h("section", h("h2", "What grows"), lead, ...verdict, ...notes(texts)), ...charts];
}
