// Draws the page from its data. Text from the target enters the document only as text nodes.

/** @type {Data} */
const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

/** @param {string} name A tag, with `.class` after it. @param {Content[]} children */
function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => typeof child === "string" || child instanceof Node));
  return element;
}

/** @param {HTMLElement} element @param {Record<string, string | number>} properties */
function styled(element, properties) {
  Object.entries(properties).forEach(([name, value]) => element.style.setProperty(name, String(value)));
  return element;
}

/** @param {number} bytes */
function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.abs(bytes) || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGTP"[power]}iB` : `${bytes} B`;
}

const count = (/** @type {number} */ number) => number.toLocaleString("en-US");
const counted = (/** @type {number} */ number, /** @type {string} */ noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (/** @type {number} */ part, /** @type {number} */ whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const signed = (/** @type {number} */ number, figure = size) => (number > 0 ? "+" : "") + figure(number);
const sum = (/** @type {number[]} */ numbers) => numbers.reduce((total, number) => total + number, 0);

const HUES = [215, 160, 35, 265, 350, 90, 190, 15, 235, 52, 315, 130];

/** Gives each name a hue, in the order in which they are first asked for. */
function palette() {
  /** @type {Map<string, number>} */
  const given = new Map();
  return (/** @type {string} */ name) => {
    given.set(name, given.get(name) ?? HUES[given.size % HUES.length]);
    return given.get(name) ?? 0;
  };
}

const tip = h("div.tip");

/** @param {HTMLElement} element @param {string[]} lines */
function withTip(element, [first, ...rest]) {
  element.onpointermove = (event) => {
    event.stopPropagation();
    tip.replaceChildren(h("b", first), ...rest.map((line) => h("div", line)));
    tip.style.display = "block";
    const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20);
    const below = event.clientY + 18;
    const top = below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 10;
    styled(tip, { left: `${Math.max(0, left)}px`, top: `${top}px` });
  };
  element.onpointerleave = () => (tip.style.display = "none");
  return element;
}

/** @param {number} part @param {number} whole */
const bar = (part, whole, hue = HUES[0]) => h("div.bar", styled(h("i"), { width: percent(Math.max(0, part), whole), "--hue": hue }));
const swatch = (/** @type {number} */ hue) => styled(h("i.swatch"), { "--hue": hue });

/**
 * Shows the first rows, and a button for more.
 * @template T
 * @param {string[]} headings One that starts with `>` is a column of figures.
 * @param {T[]} items @param {(item: T) => Content[]} row
 */
function table(headings, items, row, first = 15) {
  const cell = (/** @type {string} */ tag, /** @type {Content} */ content, /** @type {number} */ index) =>
    h(headings[index].startsWith(">") ? `${tag}.figure` : tag, content);
  const [body, more] = [h("tbody"), h("button")];
  const grow = (/** @type {number} */ rows) => {
    const shown = body.childElementCount;
    body.append(...items.slice(shown, shown + rows).map((item) => h("tr", ...row(item).map((it, index) => cell("td", it, index)))));
    more.textContent = `Show more (${count(items.length - body.childElementCount)} left)`;
    more.hidden = body.childElementCount === items.length;
  };
  more.onclick = () => grow(100);
  grow(first);
  const head = h("tr", ...headings.map((heading, index) => cell("th", heading.replace(/^>/, ""), index)));
  return h("div.table", h("table", h("thead", head), body), more);
}

/** @param {string} label @param {(text: string) => void} changed */
function searchBox(label, changed) {
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: label, ariaLabel: label });
  input.oninput = () => changed(input.value.trim().toLowerCase());
  return input;
}

/** What a reader must know about an answer. @param {Partly} answer */
function caveats({ complete, gaps = [], notes = [] }) {
  const left = gaps.slice(0, 5).map((gap) => `${size(gap.bytes)} at ${gap.start} left out: ${gap.reason}`);
  return [...(complete ? [] : ["This answer is not complete."]), ...left, ...notes].map((note) => h("p.note", note));
}

/**
 * Cuts a box into one for each weight, as near to square as it can. The weights must be positive, largest first.
 * @param {number[]} weights @param {number} total @param {Box} box
 */
function squarify(weights, total, { x, y, width, height }) {
  const areas = weights.map((weight) => (weight / total) * width * height);
  /** @type {Box[]} */
  const boxes = [];
  while (boxes.length < areas.length) {
    const [start, side] = [boxes.length, Math.min(width, height)];
    const thickness = (/** @type {number} */ end) => sum(areas.slice(start, end)) / side;
    const worst = (/** @type {number} */ end) => Math.max(areas[start] / thickness(end) ** 2, thickness(end) ** 2 / areas[end - 1]);
    let end = start + 1;
    while (end < areas.length && worst(end + 1) <= worst(end)) end++;
    const [depth, upright] = [thickness(end), width >= height];
    let along = 0;
    for (const length of areas.slice(start, end).map((area) => area / depth)) {
      boxes.push(upright ? { x, y: y + along, width: depth, height: length } : { x: x + along, y, width: length, height: depth });
      along += length;
    }
    if (upright) [x, width] = [x + depth, width - depth];
    else [y, height] = [y + depth, height - depth];
  }
  return boxes;
}

/** @typedef {(node: Tree, path: Tree[], box: Box, kind: string) => void} Place */

/**
 * A picture of a tree, which a click zooms into. `layOut` places the nodes, and gives the picture's height.
 * @param {Tree} root @param {(path: Tree[], width: number, place: Place) => number} layOut
 */
function zoomable(root, layOut) {
  const [trail, canvas] = [h("div.trail"), h("div.canvas")];
  let [path, wanted, drawnWidth] = [[root], "", 0];
  const draw = () => {
    const crumb = (/** @type {Tree} */ node, /** @type {number} */ depth) =>
      Object.assign(h("button", node.name.slice(0, 60)), { onclick: () => zoom(path.slice(0, depth + 1)) });
    trail.replaceChildren(...path.map(crumb).filter((_, depth) => depth === 0 || depth >= path.length - 3));
    canvas.replaceChildren();
    drawnWidth = canvas.clientWidth;
    const height = layOut(path, drawnWidth, (node, to, { x, y, width, height }, kind) => {
      const faint = wanted && !`${node.name} ${node.label ?? ""}`.toLowerCase().includes(wanted) ? ".faint" : "";
      const label = node.label ?? node.name;
      const hasRoom = kind === "leaf" ? width > 64 && height > 38 : width > 7 * label.length + 76;
      const text = width > 36 && height > 17 ? [h("span", label), hasRoom && h("small", size(node.bytes))] : [];
      const cell = h(`div.cell.${kind}${faint}`, ...text);
      styled(cell, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px`, "--hue": node.hue });
      cell.onclick = () => zoom(to);
      canvas.append(withTip(cell, [node.name, `${size(node.bytes)}, ${percent(node.bytes, root.bytes)}`, ...node.detail]));
    });
    canvas.style.height = `${height}px`;
  };
  const zoom = (/** @type {Tree[]} */ to) => {
    path = to;
    tip.style.display = "none";
    draw();
  };
  new ResizeObserver(() => trail.parentElement?.clientWidth !== drawnWidth && requestAnimationFrame(draw)).observe(trail);
  addEventListener("load", draw);
  const search = searchBox("Highlight", (text) => {
    wanted = text;
    draw();
  });
  return h("div", h("div.tools", trail, search), canvas);
}

const largestFirst = (/** @type {Tree} */ node) => node.children.filter((it) => it.bytes > 0).sort((a, b) => b.bytes - a.bytes);

/** @param {Tree} root */
function treemap(root) {
  const [HEIGHT, LABEL, EDGE] = [440, 22, 4];
  return zoomable(root, (path, width, place) => {
    const queue = [{ path, box: { x: 0, y: 0, width, height: HEIGHT } }];
    for (const { path, box } of queue) {
      const node = path[path.length - 1];
      const children = box.width > 50 && box.height > 2 * LABEL ? largestFirst(node) : [];
      place(node, path, box, node === root ? "whole" : children.length ? "parent" : "leaf");
      const inner = { x: box.x + EDGE, y: box.y + LABEL, width: box.width - 2 * EDGE, height: box.height - LABEL - EDGE };
      squarify(children.map((it) => it.bytes), node.bytes, inner).forEach((box, index) => {
        if (box.width > 4 && box.height > 4) queue.push({ path: [...path, children[index]], box });
      });
    }
    return HEIGHT;
  });
}

/** Callers above, callees below. @param {Tree} root */
function flameGraph(root) {
  const ROW = 22;
  return zoomable(root, (path, width, place) => {
    const box = (/** @type {number} */ x, /** @type {number} */ depth, /** @type {number} */ width) => ({ x, y: depth * ROW, width, height: ROW });
    path.slice(0, -1).forEach((node, depth) => place(node, path.slice(0, depth + 1), box(0, depth, width), "frame.faint"));
    const [queue, scale] = [[{ path, x: 0 }], width / path[path.length - 1].bytes];
    for (let { path, x } of queue) {
      const node = path[path.length - 1];
      place(node, path, box(x, path.length - 1, node.bytes * scale), node === root ? "frame.whole" : "frame");
      for (const child of largestFirst(node).filter((it) => it.bytes * scale >= 5)) {
        queue.push({ path: [...path, child], x });
        x += child.bytes * scale;
      }
    }
    return queue[queue.length - 1].path.length * ROW;
  });
}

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
      h("code", it.type), count(it.count), size(it.bytes), percent(it.bytes, total), bar(it.bytes, types[0].bytes), retained.get(it.type),
    ]));
  };
  list("");
  const lead = h("p", `${counted(types.length, "type")}, by their objects' own bytes. Garbage counts until it is collected.`);
  return [h("div.tools", lead, searchBox("Filter types", list)), holder, ...caveats(histogram)];
}

/** Leaves out a Java package. */
const unqualified = (/** @type {string} */ name) => name.replace(/^([a-z]\w*\.)+(?=[A-Z])/, "");

/** @param {Retained} retained */
function retainedPart(retained) {
  const [hue, paths] = [palette(), data.paths ?? {}];
  /** @type {Tree} */
  const root = { name: "All reachable objects", bytes: retained.reachable, detail: ["The bare part has smaller owners."], hue: 0, children: [] };
  /** @type {Map<string | undefined, Tree>} */
  const nodes = new Map(retained.objects.map(({ address, type, retained: bytes, size: own }) => {
    const detail = [`${address}@${retained.gc}, itself ${size(own)}`, paths[address]].filter(Boolean);
    const label = [type, paths[address]?.replace(/^(static|global) /, "")].filter(Boolean).map(unqualified).join(" · ");
    return [address, { name: type, label, bytes, detail, hue: hue(type), children: [] }];
  }));
  for (const { address, owner } of retained.objects) {
    (nodes.get(owner) ?? root).children.push(nodes.get(address) ?? root);
  }
  // The cells of a list each own the rest of it, and one box says that better than a nest of them.
  for (const node of nodes.values()) {
    const isRest = (/** @type {Tree} */ child) => child.name === node.name && child.bytes > 0.98 * node.bytes;
    while (node.children.some(isRest)) node.children = node.children.flatMap((child) => (isRest(child) ? child.children : [child]));
  }
  const owners = retained.objects.filter((it) => !nodes.has(it.owner));
  const rows = table(["Owner", "Kept alive by", ">Retained", ">Share"], owners, (it) => [
    h("code", swatch(hue(it.type)), it.type), h("code.path", paths[it.address]), size(it.retained), percent(it.retained, root.bytes),
  ], 8);
  const lead = h("p", "A box's area is what would be freed with its object. Boxes within it are what it owns. Click one to zoom.");
  return [lead, root.bytes > 0 && treemap(root), rows, ...caveats(retained)];
}

/** @param {Census} snapshot */
function nativeCaveats({ notes, lostRecords }) {
  const lost = lostRecords ? [`${counted(lostRecords, "record")} lost, so the tracked figures fall short.`] : [];
  return caveats({ complete: true, notes: [...lost, ...notes] });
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
  return [h(findings.length ? "p.verdict.bad" : complete ? "p.verdict.good" : "p.verdict", verdict), rows, ...caveats(verified)];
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
 * @template {"state" | "histogram" | "retained" | "verified" | "native" | "growth"} K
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
    tile("objects", histogram && sum(histogram.types.map((it) => it.count)), count),
    tile("collections", state?.gcCompleted, count),
    tile("verifier findings", verified?.findings.length, count, verified?.findings.length ? "b.bad" : "b"),
    tile("resident", growth?.rss, signed),
    tile("in tracked malloc blocks", growth && sum((growth.sites ?? []).map((site) => site.bytes)), signed),
    tile("committed in mappings", growth && sum(regionsOf(growth).map((site) => site.bytes)), signed),
    tile("threads", growth?.threads || undefined, (number) => signed(number, count)));
}

const damage = section("Damage", "verified", damagePart);
const isDamaged = Boolean(data.verified?.findings.length);
const noHeap = data.growth ? undefined : data.target.capabilities.missing.heap;
const when = new Date(data.time * 1000).toISOString().slice(0, 16).replace("T", " ");
document.title = `${data.title}: ${data.headline}`;
document.body.append(tip, h("main",
  h("header", h("h1", data.title), h("p", data.headline), h("small", `${when} UTC · tospace ${data.version}`)),
  tiles(),
  noHeap && h("p.note", `The heap is not shown: ${noHeap}`),
  ...(data.growth ? nativeCaveats(data.growth) : []),
  isDamaged && damage,
  section("Spaces", "state", spacesPart),
  section("Types", "histogram", typesPart),
  section("Retained sizes", "retained", retainedPart),
  section("Where the memory is", "native", nativePart),
  !isDamaged && damage,
  section("Malloc", "growth", ({ sites = [] }) => sitesPart(sites, "live blocks")),
  section("Mappings", "growth", (growth) => sitesPart(regionsOf(growth), "committed bytes")),
  data.growth?.categories.some(hasChanged) && section("Categories", "growth", categoriesPart)));
