// Runs a program that we did not write, has V8 write its own snapshot, and then runs no more JavaScript.
// Arguments: `typescript` or `express`, and the snapshot's path.
"use strict";
const assert = require("node:assert");
const fs = require("node:fs");
const v8 = require("node:v8");

// The checkout has another TypeScript, which `require` would find first.
const load = require("node:module").createRequire(`${process.env.NODE_PATH}/`);

/** @type {Record<string, () => Promise<unknown>>} */
const programs = {
  async typescript() {
    const ts = load("typescript");
    // A stack trace makes V8 index the compiler's lines. Node 20's snapshot would count them again for each closure.
    assert.throws(() => ts.createSourceFile(), { stack: /typescript\.js:\d+/ });
    const program = ts.createProgram([__filename], { allowJs: true, checkJs: true, lib: ["lib.es5.d.ts"], types: [] });
    return [program, program.getSemanticDiagnostics(program.getSourceFile(__filename))];
  },
  async express() {
    /** @type {unknown[]} */
    const requests = [];
    const app = load("express")();
    app.get("/orders/:id", (request, response) => response.json({ count: requests.push(request) }));
    const server = app.listen(0, "127.0.0.1");
    await new Promise((resolve) => server.once("listening", resolve));
    for (let id = 0; id < 50; id++) {
      const url = `http://127.0.0.1:${server.address().port}/orders/${id}`;
      await new Promise((resolve) => require("node:http").get(url, (response) => response.resume().on("end", resolve)));
    }
    return [server, requests];
  },
};

programs[process.argv[2]]().then((kept) => {
  const [never, ready] = [new Int32Array(new SharedArrayBuffer(4)), Buffer.from("ready\n")];
  Object.assign(globalThis, { kept });
  v8.writeHeapSnapshot(process.argv[3]);
  fs.writeSync(1, ready);
  Atomics.wait(never, 0, 0);
});
