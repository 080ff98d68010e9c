// Elements, figures, tables and pictures. Text from the target enters the document only as text nodes.

/** @param {string} name A tag, with `.class` after it. @param {Content[]} children */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => typeof child === "string" || child instanceof Node));
  return element;
}

/** @param {HTMLElement} element @param {Record<string, string | number>} properties */
export function styled(element, properties) {
  Object.entries(properties).forEach(([name, value]) => element.style.setProperty(name, String(value)));
  return element;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.abs(bytes) || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGTP"[power]}iB` : `${bytes} B`;
}

export const count = (/** @type {number} */ number) => number.toLocaleString("en-US");
export const counted = (/** @type {number} */ number, /** @type {string} */ noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (/** @type {number} */ part, /** @type {number} */ whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
export const signed = (/** @type {number} */ number, figure = size) => (number > 0 ? "+" : "") + figure(number);
export const sum = (/** @type {number[]} */ numbers) => numbers.reduce((total, number) => total + number, 0);

const HUES = [215, 160, 35, 265, 350, 90, 190, 15, 235, 52, 315, 130];

/** Gives each name a hue, in the order in which they are first asked for. */
export function palette() {
  /** @type {Map<string, number>} */
  const given = new Map();
  return (/** @type {string} */ name) => {
    given.set(name, given.get(name) ?? HUES[given.size % HUES.length]);
    return given.get(name) ?? 0;
  };
}

export const tip = h("div.tip");

/** @param {HTMLElement} element @param {string[]} lines */
export function withTip(element, [first, ...rest]) {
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
export const bar = (part, whole, hue = HUES[0]) => h("div.bar", styled(h("i"), { width: percent(Math.max(0, part), whole), "--hue": hue }));
export const swatch = (/** @type {number} */ hue) => styled(h("i.swatch"), { "--hue": hue });

/**
 * Shows the first rows, and a button for more.
 * @template T
 * @param {string[]} headings One that starts with `>` is a column of figures.
 * @param {T[]} items @param {(item: T) => Content[]} row
 */
export function table(headings, items, row, first = 15) {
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
export function searchBox(label, changed) {
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: label, ariaLabel: label });
  input.oninput = () => changed(input.value.trim().toLowerCase());
  return input;
}

export const notes = (/** @type {string[]} */ texts = []) => texts.map((note) => h("p.note", note));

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
export function treemap(root) {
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
export function flameGraph(root) {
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
