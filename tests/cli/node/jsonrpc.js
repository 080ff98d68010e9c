// npm's vscode-jsonrpc as a client of `tospace serve`.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { CancellationTokenSource, createMessageConnection } from "vscode-jsonrpc/node";
import { given, startSubject } from "./subject.js";

const shop = await startSubject();
const server = spawn(given.tospace, ["serve"], { stdio: ["pipe", "pipe", "inherit"] });
const client = createMessageConnection(server.stdout, server.stdin);
const collected = new Promise((resolve) => client.onNotification("heap.collected", resolve));
client.listen();

assert.equal((await client.sendRequest("initialize")).protocolVersion, 1);
assert.match((await client.sendRequest("target.attach", { pid: shop.pid })).runtime, /hotspot/i);

const [before] = await shop.addresses();
const { statuses, gc } = await client.sendRequest("heap.statusAt", { addresses: [before] });
assert.deepEqual([statuses[0].object, statuses[0].type], ["live", "Shop$Order"]);

const { handles } = await client.sendRequest("ref.make", { addresses: [before], gc });
await shop.ask("young");
const [after] = await shop.addresses();
assert.deepEqual((await collected).moved, [{ handle: handles[0], from: before, to: after }]);

const stats = await client.sendRequest("session.stats", {});
assert.deepEqual([stats.mapped, stats.forwarded, stats.collected], [1, 1, 0]);
console.log(stats);

const baseline = await client.sendRequest("native.baseline", { name: "start" });
assert.ok(baseline.rss > 0);
assert.deepEqual((await client.sendRequest("native.baselines", {})).baselines, [baseline]);

await assert.rejects(client.sendRequest("heap.statusAt", { addresses: [before], gc }), { data: { kind: "stale-gc" } });

// The library's own cancellation. `check.run` lasts as long as its program, which here never ends.
const cancellation = new CancellationTokenSource();
const endless = client.sendRequest("check.run", given.endless, cancellation.token);
cancellation.cancel();
await assert.rejects(endless, { code: -32800 });

server.stdin.end();
assert.deepEqual(await once(server, "exit"), [0, null]);
assert.equal(await shop.ask("young"), "ok");
shop.end();
