// The classic leaks of a Node service. Arguments: which one, and how many items of 4 KB; with none, until memory runs out.
"use strict";
const { EventEmitter } = require("node:events");

class Payload {
  data = new Array(500).fill(0);
}

const sessions = new Map();
const bus = new EventEmitter().setMaxListeners(0);
const never = new Promise(() => {});
/** @type {unknown} */
let latest = null;
let log = "";

/** @type {Record<string, (id: number) => unknown>} */
const leaks = {
  map: (id) => sessions.set(`session ${id}`, { payload: new Payload() }),
  global: () => (/** @type {any} */ (globalThis).requests ??= []).push(new Payload()),
  log: (id) => (log += `request ${id} has been served\n`),
  listeners() {
    const payload = new Payload();
    bus.on("update", function onUpdate() {
      return payload;
    });
  },
  timers() {
    const payload = new Payload();
    setInterval(function poll() {
      return payload;
    }, 3_600_000);
  },
  closure() {
    const previous = latest;
    // Closures share their scope, so `describe` keeps what only this one uses.
    [].forEach(() => previous);
    latest = { payload: new Payload(), describe() {} };
  },
  async promises() {
    const payload = new Payload();
    await never;
    return payload;
  },
};

process.stdin.on("data", () => leaks).on("end", () => process.exit());
for (let id = 0; id < Number(process.argv[3] ?? Infinity); id++) leaks[process.argv[2]](id);
console.log("ready");
