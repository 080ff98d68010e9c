// Prints what others read in a .heapsnapshot, as JSON: each constructor's count and bytes, and with a second argument the
// bytes that its instances retain, by @vscode/v8-heap-parser.
"use strict";
const fs = require("node:fs");

const bytes = fs.readFileSync(process.argv[2]);
const { snapshot, nodes, strings } = JSON.parse(bytes.toString());
const [types] = snapshot.meta.node_types;
/** @type {Record<string, [number, number]>} */
const counts = Object.create(null);
for (let at = 0; at < nodes.length; at += snapshot.meta.node_fields.length) {
  if (types[nodes[at]] !== "object") continue;
  const row = (counts[strings[nodes[at + 1]]] ??= [0, 0]);
  row[0]++;
  row[1] += nodes[at + 3];
}
let retained;
if (process.argv[3]) {
  const groups = require("@vscode/v8-heap-parser").decode_bytes(bytes).get_class_groups(0, 1e6, false);
  retained = Number(groups.find((group) => group.name() === process.argv[3])?.retained_size);
}
console.log(JSON.stringify({ counts, retained }));
