// An editor launches the semispace VM, and opens a core of it.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { Editor } from "./editor.js";
import { given } from "./subject.js";

let editor = await Editor.start();
const declined = await editor.body("setBreakpoints", { source: { path: "/main.rs" }, breakpoints: [{ line: 1 }] });
assert.equal(declined.breakpoints[0].verified, false);
await editor.setExceptionBreakpointsRequest({ filters: ["mutating"] });
await editor.launchRequest({ program: given.vm, args: ['p = pair(7, "hi"); gc()'] });
const { threadId } = await editor.during("stopped", () => editor.configurationDoneRequest());
assert.equal(await editor.command("p.head"), "7");
const { memoryReference } = await editor.body("evaluate", { expression: "p", context: "watch" });
await editor.command(`dump ${given.core}`);

const endless = assert.rejects(editor.customRequest("check.run", given.endless), /^Error: cancelled$/);
await editor.customRequest("cancel", { requestId: editor.sequence - 1 });
await endless;

await editor.during("terminated", () => editor.continueRequest({ threadId }));
assert.equal(editor.messages.find((message) => message.event === "exited").body.exitCode, 0);
while (!editor.output("stdout").includes("ready\n")) await editor.during("output", () => {});
await editor.leave();

editor = await Editor.start();
await editor.configurationDoneRequest();
const entry = await editor.during("stopped", () => editor.attachRequest({ core: given.core }));
const roots = await editor.scope(entry.threadId, "Roots");
assert.equal((await editor.expand(roots.global)).p.memoryReference, memoryReference);
await assert.rejects(editor.continueRequest({ threadId }), /nothing happens in a core/);
await editor.leave();

// A launched program ends with the debug session.
editor = await Editor.start();
await editor.launchRequest({ ...given.endless, stopOnEntry: true });
const { threadId: pid } = await editor.during("stopped", () => editor.configurationDoneRequest());
await editor.leave();
while (existsSync(`/proc/${pid}/exe`)) await new Promise(setImmediate);
