// Draws the page from its data.

import { bar, count, counted, flameGraph, h, notes, palette, percent, searchBox, signed, size, styled, sum, swatch, table, tip, withTip } from "./draw.js";
import { trendSections } from "./trends.js";
import { leaksPart, loadersPart, ownersPart, retainedPart, threadsPart, wastePart } from "./verdict.js";

/** @type {Data} */
const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

/** Adds up spaces of one name: all of them, or only those side by side. @param {Space[]} spaces @param {boolean} adjacent */
function merged(spaces, adjacent) {
  /** @type {(Space & { bytes: number, regions: number })[]} */
  const groups = [];
  for (const space of spaces.toSorted((a, b) => Number(BigInt(a.start) - BigInt(b.start)))) {
    const bytes = Number(BigInt(space.end) - BigInt(space.start));
    const group = groups.slice(adjacent ? -1 : 0).find((it) => it.name === space.name);
    if (group) Object.assign(group, { end: space.end, bytes: group.bytes + bytes, used: group.used + space.used, regions: group.regions + 1 });
    else groups.push({ ...space, bytes, regions: 1 });
  }
  return groups;
}

/** @param {HeapState} state */
function spacesPart({ spaces }) {
  const [colours, groups, runs] = [palette(), merged(spaces, false), merged(spaces, true).filter((run) => run.bytes > 0)];
  const total = sum(groups.map((group) => group.bytes));
  const rows = table(["Space", ">Regions", ">From", ">To", ">Size", ">Used", ">", ""], groups, (it) => [
    h("span", it.used ? swatch(colours(it.name)) : h("i.swatch.empty"), it.name), count(it.regions), h("code", it.start), h("code", it.end),
    size(it.bytes), size(it.used), percent(it.used, it.bytes), bar(it.used, it.bytes, colours(it.name)),
  ]);
  const blocks = runs.map((run) => {
    const fill = styled(h("i"), { width: percent(run.used, run.bytes) });
    const block = styled(h(run.used ? "div" : "div.empty", fill, h("span", run.name)), { "--hue": colours(run.name), "flex-grow": (1000 * run.bytes) / total });
    return withTip(block, [run.name, `${size(run.used)} of ${size(run.bytes)} used`, `${run.start} to ${run.end}`]);
  });
  const lead = h("p", "In address order and to scale, without the gaps between them. The solid part of each is in use.");
  return [lead, h(runs.length > 60 ? "div.map.dense" : "div.map", ...blocks), rows];
}

/** @param {Histogram} histogram */
function typesPart(histogram) {
  const { types } = histogram;
  const [total, holder] = [sum(types.map((it) => it.bytes)), h("div")];
  const retained = new Map(data.retained?.types.map((it) => [it.type, size(it.retained)]));
  const list = (/** @type {string} */ wanted) => {
    const matching = types.filter((it) => it.type.toLowerCase().includes(wanted));
    holder.replaceChildren(table(["Type", ">Objects", ">Bytes", ">Share", "", ">Retained"], matching, (it) => [
      h("span", h("code", it.type), it.loaderName && h("small", ` of ${it.loaderName}`)), count(it.count), size(it.bytes), percent(it.bytes, total),
      bar(it.bytes, types[0].bytes), !it.loaderName && retained.get(it.type),
    ]));
  };
  list("");
  const lead = h("p", `${counted(types.length, "type")}, by their objects' own bytes. Garbage counts until it is collected.`);
  return [h("div.tools", lead, searchBox("Filter types", list)), holder, ...notes(histogram.notes)];
}

/** @param {Census} snapshot */
function nativeCaveats({ notes: texts, lostRecords }) {
  const lost = lostRecords ? [`${counted(lostRecords, "record")} lost, so the tracked figures fall short.`] : [];
  return notes([...lost, ...texts]);
}

/** @param {Census} snapshot */
function nativePart(snapshot) {
  const hue = palette();
  const weight = (/** @type {Category} */ it) => (snapshot.rss === null ? it.committed : (it.resident ?? 0));
  const [reserved, committed] = [snapshot.unaccountedReserved ?? 0, snapshot.unaccountedCommitted ?? 0];
  const rest = snapshot.unaccounted || reserved ? [{ name: "unaccounted", reserved, committed, resident: snapshot.unaccounted }] : [];
  const categories = [...snapshot.categories, ...rest].sort((a, b) => weight(b) - weight(a));
  const total = sum(categories.map(weight));
  const blocks = categories.filter((it) => weight(it) > 0).map((it) => {
    const block = styled(h("div", h("i"), h("span", it.name)), { "--hue": hue(it.name), "flex-grow": (1000 * weight(it)) / total });
    return withTip(block, [it.name, `${size(weight(it))}, ${percent(weight(it), total)}`]);
  });
  const rows = table(["Category", ">Reserved", ">Committed", ">Resident", ">Share", ""], categories, (it) => [
    h("span", swatch(hue(it.name)), it.name), it.reserved > 0 && size(it.reserved), it.committed > 0 && size(it.committed),
    it.resident !== null && size(it.resident), percent(weight(it), total), bar(weight(it), weight(categories[0]), hue(it.name)),
  ], 30);
  const whole = snapshot.rss === null ? "A core has no resident sizes, so this splits committed memory" : `${size(snapshot.rss)} resident`;
  const classes = snapshot.classes === null ? "" : `, ${count(snapshot.classes)} classes`;
  const lead = h("p", `${whole}. ${counted(snapshot.threads, "thread")}${classes}; the allocator is ${snapshot.malloc.allocator}.`);
  return [lead, h("div.map", ...blocks), rows, ...nativeCaveats(snapshot)];
}

/** @param {Verified} verified */
function damagePart(verified) {
  const { findings, objects, complete } = verified;
  const verdict = `${findings.length ? counted(findings.length, "finding") : "No damage found"} in ${counted(objects, "object")}.`;
  const rows = findings.length > 0 && table(["Kind", "Holder", "Field", "Value", "What is wrong"], findings, (it) => [
    h("code.bad", it.kind), h("code", [it.holderType, it.holder].filter(Boolean).join(" at ")), h("code", it.field), h("code", it.value), it.message,
  ]);
  return [h(findings.length ? "p.verdict.bad" : complete ? "p.verdict.good" : "p.verdict", verdict), rows];
}

const frameName = (/** @type {Frame} */ frame) => frame.function ?? [frame.pc ?? "?", frame.module].filter(Boolean).join(" in ");
const frameSource = (/** @type {Frame} */ frame) => [frame.file, frame.line].filter(Boolean).join(":");

/** Leaves out a C++ function's parameters. */
const shortName = (/** @type {Frame} */ frame) => frameName(frame).replace(/(?<=[\w>])(?<!operator)\(.*$/, "");

/** Merges the stacks of the sites that grew, from the outermost frame. @param {Site[]} sites */
function callTree(sites) {
  const hue = palette();
  /** @type {Tree} */
  const root = { name: "All growth", bytes: 0, detail: [], hue: 0, children: [] };
  /** @type {Map<Tree, Map<string, Tree>>} */
  const callees = new Map();
  for (const { bytes, frames } of sites.filter((site) => site.bytes > 0)) {
    root.bytes += bytes;
    frames.reduceRight((caller, frame) => {
      const [known, name, module] = [callees.get(caller) ?? new Map(), frameName(frame), frame.module ?? ""];
      const node = known.get(name + module) ?? { name, label: shortName(frame), bytes: 0, detail: [module], hue: hue(module), children: [] };
      if (!known.has(name + module)) caller.children.push(node);
      callees.set(caller, known.set(name + module, node));
      node.bytes += bytes;
      return node;
    }, root);
  }
  return root;
}

/** @param {Site[]} all @param {string} what What the bytes are. */
function sitesPart(all, what) {
  const sites = all.filter((site) => site.bytes !== 0).sort((a, b) => b.bytes - a.bytes);
  if (!sites.length) return [h("p", "No call site has changed.")];
  const stack = (/** @type {Site} */ { frames, applicationFrame }) => h("details",
    h("summary", h("code", frames.slice(applicationFrame ?? 0).slice(0, 3).map(shortName).join(" ← ") || "unknown")),
    ...frames.map((frame) => h("div", h("code", frameName(frame)), " ", h("small", `${frameSource(frame)} ${frame.module ?? ""}`))));
  const rows = table(["Call site, and its callers", ">", ">Growth", ""], sites, (it) => [
    stack(it), it.count !== undefined && signed(it.count, (blocks) => counted(blocks, "block")), signed(it.bytes), bar(it.bytes, sites[0].bytes),
  ], 8);
  const lead = h("p", `A frame's width is the growth in ${what} beneath it, and its colour is its module. Callers are on top. Click to zoom.`);
  return sites[0].bytes > 0 ? [lead, flameGraph(callTree(sites)), rows] : [rows];
}

const regionsOf = (/** @type {Census} */ { regionSites = [] }) => regionSites.map((site) => ({ ...site, bytes: site.committed }));

const hasChanged = (/** @type {Category} */ it) => Boolean(it.reserved || it.committed || it.resident);

/** @param {Census} growth */
function categoriesPart({ categories }) {
  const changed = categories.filter(hasChanged);
  const change = (/** @type {number | null} */ bytes) => (bytes ? signed(bytes) : "");
  return [table(["Category", ">Reserved", ">Committed", ">Resident"], changed, (it) => [it.name, change(it.reserved), change(it.committed), change(it.resident)])];
}

/**
 * A section, or why it is absent.
 * @template {"leaks" | "owners" | "waste" | "loaders" | "threads" | "state" | "histogram" | "retained" | "verified" | "native" | "growth"} K
 * @param {string} title @param {K} name @param {(answer: NonNullable<Data[K]>) => Content[]} draw
 */
function section(title, name, draw) {
  const answer = data[name];
  const missing = data.missing[name];
  const content = answer ? draw(answer) : missing && [h("p.note", `Not available: ${missing}`)];
  return content && h("section", h("h2", title), ...content);
}

function tiles() {
  const { state, histogram, retained, verified, native, growth } = data;
  const tile = (/** @type {string} */ label, /** @type {number | null | undefined} */ value, figure = size, kind = "b") =>
    typeof value === "number" && h("div", h(kind, figure(value)), h("span", label));
  return h("div.tiles",
    tile("resident", native?.rss),
    tile("heap in use", state && sum(state.spaces.map((space) => space.used))),
    tile("reachable", retained?.reachable),
    tile("owned off the heap", retained?.offHeap?.bytes),
    tile("objects", histogram && sum(histogram.types.map((it) => it.count)), count),
    tile("collections", state?.gcCompleted, count),
    tile("verifier findings", verified?.findings.length, count, verified?.findings.length ? "b.bad" : "b"),
    tile("resident", growth?.rss, signed),
    tile("in tracked malloc blocks", growth && sum((growth.sites ?? []).map((site) => site.bytes)), signed),
    tile("committed in mappings", growth && sum(regionsOf(growth).map((site) => site.bytes)), signed),
    tile("threads", growth?.threads || undefined, (number) => signed(number, count)));
}

/** What any part lacks, with the reason. Parts often share one. */
function incompleteness() {
  const { leaks, owners, waste, loaders, threads, histogram, retained, verified, state } = data;
  const gaps = [leaks, owners, waste, loaders, threads, histogram, retained, verified, state].flatMap((it) => it?.gaps ?? []);
  const reasons = [...new Set([
    ...gaps.map((gap) => (gap.bytes ? `${size(gap.bytes)} at ${gap.start} left out: ${gap.reason}` : gap.reason)),
    ...Object.values(data.missing),
  ])];
  const shown = [...reasons.slice(0, 8), ...(reasons.length > 8 ? [`and ${count(reasons.length - 8)} more`] : [])];
  return reasons.length > 0 && h("div.note", h("b", "This page is not complete."), ...shown.map((reason) => h("div", reason)));
}

const damage = section("Damage", "verified", damagePart);
const isDamaged = Boolean(data.verified?.findings.length);
const noHeap = data.growth ? undefined : data.target.capabilities.missing.heap;
const when = new Date(data.time * 1000).toISOString().slice(0, 16).replace("T", " ");
document.title = `${data.title}: ${data.headline}`;
document.body.append(tip, h("main",
  h("header", h("h1", data.title), h("p", data.headline), h("small", `${when} UTC · tospace ${data.version}`)),
  incompleteness(),
  tiles(),
  noHeap && h("p.note", `The heap is not shown: ${noHeap}`),
  ...(data.growth ? nativeCaveats(data.growth) : []),
  ...(data.trends ? trendSections(data.trends) : []),
  isDamaged && damage,
  section("Suspects", "leaks", leaksPart),
  section("Waste", "waste", wastePart),
  section("Class loaders", "loaders", loadersPart),
  section("Threads", "threads", threadsPart),
  section("Retained sizes", "retained", retainedPart),
  data.owners?.owners.length !== 0 && section("Native memory by owner", "owners", ownersPart),
  section("Types", "histogram", typesPart),
  section("Where the memory is", "native", nativePart),
  !isDamaged && damage,
  section("Spaces", "state", spacesPart),
  section("Malloc", "growth", ({ sites = [] }) => sitesPart(sites, "live blocks")),
  section("Mappings", "growth", (growth) => sitesPart(regionsOf(growth), "committed bytes")),
  data.growth?.categories.some(hasChanged) && section("Categories", "growth", categoriesPart)));
