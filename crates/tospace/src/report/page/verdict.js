// The parts that say who holds the heap: suspects, waste, class loaders, threads and retained sizes.

import { bar, count, counted, h, palette, percent, size, sum, table, treemap } from "./draw.js";

/** Leaves out Java packages. */
const unqualified = (/** @type {string} */ text) => text.replaceAll(/\b([a-z]\w*\.)+(?=[A-Z])/g, "");

/** As the commands spell an object. @param {{ type?: string, name?: string }} object */
function named({ type = "the boot loader", name }) {
  if (name === undefined) return type;
  return name.startsWith('"') ? `${type} ${name}` : `class ${name}`;
}

/** What to look for in the source, by kind of suspect. @type {Record<string, string>} */
const ADVICE = {
  "collection": "If it grows with use, find what should remove its entries, or give it a bound.",
  "thread-local": "A pool's threads outlive their tasks, so a value stays until the variable is cleared.",
  "class-loader": "One reference keeps a loader with all its classes and their statics. Drop it when the application stops.",
  "finalizer-queue": "None is freed until its finalizer has run. See whether the thread that runs them is stuck.",
  "thread": "It is freed when that function returns. See whether it gathers what it could stream.",
};

/** @param {Suspect} suspect @param {number} index */
function suspectCard({ kind, summary, retained, share, offHeap, contents, expression, root, path }, index) {
  const links = path.filter((link) => !link.internal).map((link) => h("div",
    h("code", named(link)), " ", h("code.path", link.key ?? link.field, link.repeats !== undefined && !link.key && ` (and ${count(link.repeats)} more like it)`)));
  const types = table(["It retains", ">Objects", ">Bytes", ""], contents, (it) => [h("code", it.type), count(it.count), size(it.bytes), bar(it.bytes, retained)], 4);
  return h("div.suspect",
    h("div.share", h("b", percent(share, 1)), h("span", size(retained)), offHeap !== undefined && h("span", `${size(offHeap)} off the heap`), h("small", kind)),
    h("div",
      Object.assign(h("h3", summary.replaceAll(/\b([a-z]\w*\.){2,}(?=[A-Z])/g, "")), { title: summary }),
      ADVICE[kind] && h("p", ADVICE[kind]),
      Object.assign(h("details", h("summary", h("code", expression)), h("div", h("small", `from ${root.name}`)), ...links, types), { open: index === 0 })));
}

/** @param {Leaks} leaks */
export function leaksPart({ suspects, reachable, complete }) {
  if (!suspects.length) {
    return [h(complete ? "p.verdict.good" : "p.verdict", `None: nothing in the ${size(reachable)} that is ${complete ? "" : "known to be "}reachable stands out.`)];
  }
  const held = sum(suspects.map((it) => it.retained));
  const owned = sum(suspects.map((it) => it.offHeap ?? 0));
  const lead = `${counted(suspects.length, "place")} ${suspects.length > 1 ? "hold" : "holds"} ${percent(held, reachable)} of the ${size(reachable)} that is reachable`;
  return [h("p", lead, owned > 0 && `, and ${size(owned)} off the heap`, "."), ...suspects.map(suspectCard)];
}

/** @param {Owners} answer */
export function ownersPart({ owners }) {
  const rows = table(["Owner", "Held by", "Kind", ">Objects", ">Off the heap", ""], owners, (it) => [
    h("code", it.type), h("code.path", it.holder), it.likely ? `${it.kind}, likely` : it.kind, count(it.count), size(it.bytes), bar(it.bytes, owners[0].bytes),
  ], 6);
  return [h("p", `Objects own ${size(sum(owners.map((it) => it.bytes)))} of native memory. A likely owner only has a word that points to a malloc block.`), rows];
}

/** @param {Waste} waste */
export function wastePart({ items, bytes }) {
  if (!items.length) return [h("p", "None was found.")];
  const rows = table(["Held by", "Kind", ">Objects", ">To be saved", ""], items, (it) => [
    h("code", it.holder), it.kind.replace("-", " "), count(it.count), size(it.bytes), bar(it.bytes, items[0].bytes),
  ], 5);
  return [h("p", `${size(bytes)} could be saved without losing any data.`), rows];
}

/** @param {Loaders} answer */
export function loadersPart({ loaders, reachable }) {
  const pinned = loaders.filter((it) => it.closed && it.reachable).length;
  const rows = table(["Loader", ">Classes", ">Instances", ">Retained", ""], loaders, (it) => [
    h("div", h("code", named(it)), " ", !it.reachable && h("small", "unreachable"),
      it.reachable && it.closed && h("span", h("small.bad", "closed"), h("div", h("code.path", it.why)))),
    count(it.classes), count(it.instances), size(it.retained), bar(it.retained, reachable),
  ], 6);
  const lead = `${counted(loaders.length, "loader")} with ${count(sum(loaders.map((it) => it.classes)))} classes.`;
  return [h("p", lead, pinned > 0 && h("span.bad", ` Closed but still reachable: ${count(pinned)}.`)), rows];
}

/** @param {Threads} answer */
export function threadsPart({ threads, deadlocks }) {
  const nameOf = (/** @type {number} */ id) => threads.find((it) => it.id === id)?.name ?? String(id);
  /** The threads of a pool differ in a number at the end. @type {Map<string, Threads["threads"]>} */
  const pools = new Map();
  for (const thread of threads) {
    const pool = thread.name.replace(/\d+$/, "…");
    pools.set(pool, [...(pools.get(pool) ?? []), thread]);
  }
  const states = (/** @type {Threads["threads"]} */ members) => [...new Set(members.map((it) => it.state))].filter(Boolean)
    .map((state) => (members.length > 1 ? `${members.filter((it) => it.state === state).length} ${state}` : state)).join(", ");
  const rows = table(["Name", "State", ">Threads"], [...pools].sort((a, b) => b[1].length - a[1].length), ([pool, members]) => [
    h("code", members.length > 1 ? pool : members[0].name), states(members), count(members.length),
  ], 5);
  const cycles = deadlocks.map((ids) => h("p.verdict.bad", `Deadlock between ${ids.map(nameOf).join(", ")}`));
  return [h("p", `${counted(threads.length, "thread")}.`), ...cycles, rows];
}

/** @param {Retained} retained */
export function retainedPart({ tree, reachable, offHeap, gc }) {
  const hue = palette();
  /** @type {Tree} */
  const root = { name: "All reachable objects", bytes: reachable, detail: ["The bare part has smaller owners."], hue: 0, children: [] };
  const above = [root];
  const title = (/** @type {Row} */ row) => (row.count > 1 ? `${count(row.count)} × ${named(row)}` : named(row));
  for (const row of tree) {
    const holder = row.field ?? row.why?.replace(/^(static|global) /, "");
    const detail = [`${row.count > 1 ? "the largest is " : ""}${row.address}@${gc}`, row.why ?? row.field ?? "", row.offHeap ? `${size(row.offHeap)} off the heap` : ""].filter(Boolean);
    const label = unqualified([title(row), holder].filter(Boolean).join(" · "));
    above[row.depth + 1] = { name: title(row), label, bytes: row.retained, detail, hue: hue(row.type), children: [] };
    above[row.depth].children.push(above[row.depth + 1]);
  }
  const rows = table(["Owner", "Kept alive by", ">Retained", ">Share", offHeap ? ">Off the heap" : ">"], tree.filter((row) => row.depth === 0), (it) => [
    h("code", title(it)), h("code.path", it.why ?? "several owners"), size(it.retained), percent(it.retained, reachable), it.offHeap !== undefined && size(it.offHeap),
  ], 8);
  const lead = h("p", "A box's area is what would be freed with its objects. Boxes within it are what they own, by type. Click one to zoom.");
  return [lead, reachable > 0 && treemap(root), rows];
}
