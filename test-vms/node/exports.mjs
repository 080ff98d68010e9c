// An ES module whose variables leak: one that it exports, and one that it does not. It imports the first from itself.
import { cache as imported } from "./exports.mjs";

class Payload {
  data = new Array(500).fill(0);
}

export const cache = new Map();
/** @type {Payload[]} */
const hidden = [];

for (let id = 0; id < 1500; id++) imported.set(id, new Payload());
while (hidden.length < 1000) hidden.push(new Payload());
process.stdin.on("data", () => [cache, hidden]).on("end", () => process.exit());
console.log("ready");
