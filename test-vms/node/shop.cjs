// Holds objects of every kind, and takes orders by lines. It needs --expose-gc.
/* global gc */
"use strict";
const { constants } = require("node:perf_hooks");
const readline = require("node:readline");
const v8 = require("node:v8");
const { Worker, isMainThread, parentPort, workerData } = require("node:worker_threads");

const addon = { exports: /** @type {any} */ ({}) };
process.dlopen(addon, process.env.ADDON);
const address = addon.exports;

class Order {
  #secret;
  /** @param {number} id */
  constructor(id) {
    this.id = id;
    this.price = id + 0.5;
    this.lines = [id];
    this.#secret = -id;
  }
  secret() {
    return this.#secret;
  }
}
class RushOrder extends Order {}
class Customer {}
class Chain {}
class Key {}
class Attachment {}
class Receipt {}
class Scrap {
  /** @param {unknown} next */
  constructor(next) {
    this.next = next;
    this.parts = [next, 1.5];
  }
}

/** @type {(Order | null)[]} */
const orders = [];
/** @type {Map<string, {onClose: () => number}>} */
const sessions = new Map();
/** @type {Record<string, unknown>} */
const samples = {};
const attachments = new WeakMap();
/** @type {unknown[]} */
const keys = [];
/** @type {Worker[]} */
const workers = [];
/** @type {unknown[]} */
let ring = [];
const queue = Array.from({ length: 2000 }, (_, index) => ({ index }));

/** @param {string} name */
function openSession(name) {
  const buffer = new Receipt();
  sessions.set(name, {
    onClose() {
      return Object.keys(buffer).length;
    },
  });
}

function makeSamples() {
  const text = "abcdefghijklmnopqrstuvwxyz".repeat(2).split("").join("");
  const customer = Object.assign(new Customer(), { name: "Zoë ☃", vip: true, note: null, age: undefined, big: -(2n ** 70n) });
  for (let index = 0; index < 12; index++) Object.defineProperty(customer, `extra${index}`, { value: index });
  Object.defineProperty(customer, "late", { value: new Receipt() });
  const dictionary = Object.fromEntries(Array.from({ length: 2000 }, (_, index) => [`key${index}`, index]));
  delete dictionary.key0;
  const map = new Map([["gone", 0], ["one", 1], ["two", 2.5]]);
  map.delete("gone");
  const holey = [1, 2, "three"];
  delete holey[1];
  Object.assign(samples, {
    customer, dictionary, map, holey,
    rush: new RushOrder(-7),
    set: new Set([3, "four"]),
    doubles: [0.25, 8],
    sequential: text,
    cons: text + process.argv.length,
    sliced: text.slice(3, 40),
    external: Buffer.alloc(2 << 20, "x").toString("latin1"),
    large: new Array(100_000).fill(null),
  });
}

/** Makes garbage of several shapes, of which the last `kept` live on. @param {number} count */
function churn(count, kept = 30_000) {
  for (let index = 0; index < count; index++) {
    const scrap = new Scrap(index % 64 ? { index, text: `scrap ${index}` } : JSON.parse(`[${index}, "a", {"b": 2.5}]`));
    ring[(index * 7) % kept] = index % 5 ? new Scrap(scrap) : () => scrap;
  }
}

/** @param {number} kept */
function stayBusy(kept) {
  churn(kept, kept);
  if (Math.random() < 0.02) gc?.();
  setImmediate(stayBusy, kept);
}

/** Leaves next to no time between collections, as a heap does that is nearly full. */
function thrash() {
  for (let round = 0; round < 10; round++) gc?.();
  setImmediate(thrash);
}

/** @param {unknown} object @param {boolean[]} store */
const hex = (object, ...store) => `0x${(object ? address(object, ...store) : 0).toString(16)}`;

/** Runs `look` again if a collection moved what it saw. @param {() => string} look */
function steady(look) {
  for (let last = look(); ; ) {
    const again = look();
    if (again === last) return last;
    last = again;
  }
}

/** The longest time between two ticks of a timer that `pause` starts, in milliseconds. */
const ticks = { last: 0, longest: 0 };
function tick() {
  const now = performance.now();
  [ticks.longest, ticks.last] = [Math.max(ticks.longest, now - (ticks.last || now)), now];
}

const found = new Float64Array(100_000);

/** @type {Record<string, (...words: string[]) => unknown>} */
const commands = {
  order: (count) => void Array.from({ length: +count }, () => orders.push(new Order(orders.length))),
  drop: (step) => orders.forEach((_, index) => index % +step || (orders[index] = null)),
  young(count) {
    for (let round = 0; round < +count; round++) gc?.({ type: "minor" });
  },
  full: () => void gc?.(),
  churn: (count) => churn(+count),
  forget: () => void (ring = []),
  hang: () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0),
  committed: () => String(v8.getHeapStatistics().total_heap_size),
  shift: () => void queue.shift(),
  store: () => hex(queue, true),
  sample: (name) => hex(name === "closure" ? sessions.get("abc")?.onClose : samples[name]),
  addresses: () =>
    steady(() => {
      orders.forEach((order, index) => (found[index] = order ? address(order) : 0));
      return Array.from(found.subarray(0, orders.length), (at) => `0x${at.toString(16)}`).join(" ");
    }),
  renumber(index, id) {
    const order = orders[+index];
    if (order) order.id = +id;
  },
  // Using a string as a key makes it lead to the one copy that V8 keeps of each key.
  thin() {
    const [first, second] = [0, 1].map(() => ["a thin", "string", process.argv.length].join(" "));
    [first, second].forEach((key) => Reflect.set(samples, key, 0));
    return hex((samples.thin = second));
  },
  chain(length) {
    let next = null;
    for (let index = 0; index < +length; index++) next = new Scrap(next);
    samples.chain = Object.assign(new Chain(), { next });
  },
  // `gc()` would also sweep. A large array that the old generation has no room for starts a collection that does not.
  async collect() {
    const entries = new Promise((resolve) => {
      const isMajor = (/** @type {any} */ entry) => entry.detail.kind === constants.NODE_PERFORMANCE_GC_MAJOR;
      new PerformanceObserver((list) => list.getEntries().some(isMajor) && resolve(true)).observe({ type: "gc" });
    });
    while (!(await Promise.race([entries, new Promise((resolve) => setImmediate(resolve))]))) ring.push(new Array(300_000).fill(0));
  },
  attach: () => void attachments.set((keys[0] = new Key()), Object.assign(new Attachment(), { key: keys[0], data: new Array(5000).fill(0) })),
  repeat(count) {
    while (keys.length < +count) keys.push(["the same", "text"].join(" "));
  },
  detach: () => void keys.pop(),
  busy: (kept) => void setImmediate(stayBusy, +kept),
  thrash: () => void setImmediate(thrash),
  pause() {
    if (!ticks.last) setInterval(tick, 1);
    tick();
    const { longest } = ticks;
    ticks.longest = 0;
    return String(longest);
  },
  snapshot: (path) => void v8.writeHeapSnapshot(path),
  worker: (count) =>
    new Promise((resolve) => {
      const worker = new Worker(__filename, { workerData: count });
      workers.push(worker.once("message", resolve));
    }),
  tell: (index, ...words) => new Promise((resolve) => workers[+index].once("message", resolve).postMessage(words.join(" "))),
  terminate: async (index) => void (await workers[+index].terminate()),
};

/** @param {string} line */
async function obey(line) {
  const [command, ...words] = line.split(" ");
  return (await commands[command](...words)) ?? "ok";
}

commands.order(workerData ?? process.argv[2]);
if (isMainThread) {
  ["abc", "def"].forEach(openSession);
  makeSamples();
  readline
    .createInterface({ input: process.stdin })
    .on("line", async (line) => console.log(await obey(line)))
    .on("close", () => process.exit());
  console.log("ready");
} else {
  parentPort?.on("message", async (line) => parentPort?.postMessage(await obey(line))).postMessage("ok");
}
