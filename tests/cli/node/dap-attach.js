// An editor attaches to a JVM, expands an object, sees it move, and catches a write to it.

import assert from "node:assert/strict";
import { Editor } from "./editor.js";
import { startSubject } from "./subject.js";

const [shop, editor] = await Promise.all([startSubject(), Editor.start()]);
await assert.rejects(editor.attachRequest({}), /give `program` to launch, or `pid`/);
await editor.attachRequest({ pid: String(shop.pid) });
await editor.configurationDoneRequest();
assert.equal(await shop.ask("call Extras.shelve 250"), "ok");
const before = await shop.addresses();

const { threads } = await editor.body("threads");
const threadId = threads.find((thread) => thread.name === "VM Thread").id;
const pause = await editor.during("stopped", () => editor.pauseRequest({ threadId }));
assert.deepEqual([pause.reason, pause.threadId], ["pause", threadId]);
const { stackFrames } = await editor.body("stackTrace", { threadId });
assert.ok(stackFrames.some((frame) => frame.name.includes("VMThread::run")), JSON.stringify(stackFrames));

assert.ok(Object.keys(await editor.scope(threadId, "Spaces")).some((name) => /eden/i.test(name)));
assert.equal((await editor.scope(threadId, "Types"))["Shop$Order"].indexedVariables, 1500);
const orders = (await editor.expand((await editor.scope(threadId, "Roots")).static, { start: 0, count: 10_000 }))["Shop.orders"];
assert.equal(orders.indexedVariables, 1500);
const page = await editor.expand(orders, { filter: "indexed", start: 700, count: 3 });
assert.deepEqual(Object.values(page).map((order) => order.memoryReference), before.slice(700, 703));
const rest = await editor.expand((await editor.expand(orders))["…"]);
assert.deepEqual(Object.values(rest).map((order) => order.memoryReference), before.slice(1000));

const order = page["[701]"];
const fields = await editor.expand(order);
assert.deepEqual([fields.id.value, fields.quantity.value, fields.price.value], ["701", "2", "701.5"]);
assert.match(fields.item.value, /^java.lang.String 0x\w+@\d+ "coffee"$/);
assert.match(await editor.command("Shop.orders[701].customer.name"), /"Ada"/);

// A collection expands to its entries, in pages, and last to its fields.
const shelves = await editor.body("evaluate", { expression: "Extras.SHELVES", context: "watch" });
assert.match(shelves.result, /^java.util.LinkedHashMap 0x\w+@\d+, length 250/);
assert.equal(shelves.indexedVariables, 251);
const last = await editor.expand(shelves, { filter: "indexed", start: 248, count: 3 });
assert.deepEqual(Object.keys(last), ['["shelf 248"]', '["shelf 249"]', "fields"]);
assert.equal((await editor.expand(last.fields)).size.value, "250");
const shelf = await editor.expand(last['["shelf 249"]']);
assert.deepEqual(Object.keys(shelf), ["[0]", "[1]", "fields"]);
assert.match(shelf["[1]"].value, /^java.lang.Integer 0x\w+@\d+ 62001$/);

const { fields: raw } = await editor.body("object.read", { address: before[701] });
const { offset } = raw.find((field) => field.name === "id");
const memory = await editor.body("readMemory", { memoryReference: order.memoryReference, offset, count: 8 });
assert.equal(Buffer.from(memory.data, "base64").readBigInt64LE(), 701n);
assert.deepEqual(await editor.body("readMemory", { memoryReference: "0x10", count: 8 }), { address: "0x10", data: "", unreadableBytes: 8 });

const { dataId } = await editor.body("dataBreakpointInfo", { variablesReference: order.variablesReference, name: "quantity" });
const { breakpoints: [watch] } = await editor.body("setDataBreakpoints", { breakpoints: [{ dataId, accessType: "write" }] });
assert.ok(watch.verified, watch.message);
assert.deepEqual((await editor.body("completions", { text: "show $", column: 7 })).targets, [{ label: "$1", start: 6, length: 1 }]);
assert.match(await editor.command("why $1"), /static Shop.orders/);

await editor.setExceptionBreakpointsRequest({ filters: ["analyzing"] });
await editor.continueRequest({ threadId });
await assert.rejects(editor.expand(order), /has run since/);
const young = shop.ask("young");
const collection = await editor.during("stopped", () => {});
assert.deepEqual([collection.reason, collection.threadId], ["exception", threadId]);
assert.match((await editor.scope(threadId, "Spaces")).phase.value, /^analyzing/);

await editor.setExceptionBreakpointsRequest({ filters: [] });
await editor.during("invalidated", () => editor.continueRequest({ threadId }));
await young;
const after = await shop.addresses();
assert.notEqual(after[701], before[701]);

const sold = shop.ask("sell 701");
const write = await editor.during("stopped", () => {});
assert.deepEqual([write.reason, write.hitBreakpointIds], ["data breakpoint", [watch.id]]);
const { $1: held } = await editor.scope(write.threadId, "Held objects");
assert.equal(held.memoryReference, after[701]);
assert.equal((await editor.expand(held)).quantity.value, "3");
assert.ok(editor.output("console").includes(`$1 Shop$Order moved ${before[701]} -> ${after[701]}`));

await editor.during("continued", () => editor.command("resume"));
await sold;
await shop.ask("drop 1");
const ended = await editor.during("breakpoint", () => shop.ask("full"));
assert.deepEqual(ended.breakpoint, { id: watch.id, verified: false, message: "the object is dead" });

assert.ok((await editor.body("native.snapshot", {})).rss > 0);
await assert.rejects(editor.nextRequest({ threadId }), /does not step/);
await assert.rejects(editor.command("histgoram -n 1"), /histogram/);

// A process that was attached to is left running, even if the editor asks otherwise and has paused it.
await editor.during("stopped", () => editor.pauseRequest({ threadId }));
await editor.leave({ terminateDebuggee: true });
assert.equal(await shop.ask("young"), "ok");
shop.end();
