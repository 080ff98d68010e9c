// An editor attaches to Node, and sees JavaScript's types, variables and entries.

import assert from "node:assert/strict";
import { Editor } from "./editor.js";
import { startSubject } from "./subject.js";

const [subject, editor] = await Promise.all([startSubject(), Editor.start()]);
await editor.attachRequest({ pid: String(subject.pid) });
await editor.configurationDoneRequest();
const threadId = subject.pid;
await editor.during("stopped", () => editor.pauseRequest({ threadId }));
const { stackFrames } = await editor.body("stackTrace", { threadId });
assert.ok(stackFrames.some((frame) => frame.name.includes("node::Start")), JSON.stringify(stackFrames));

assert.equal((await editor.scope(threadId, "Types")).Payload.namedVariables, 50);
const session = await editor.body("evaluate", { expression: 'sessions["session 7"]', context: "watch" });
const { payload } = await editor.expand(session);
const elements = await editor.expand((await editor.expand(payload)).data);
assert.equal(elements["[499]"]?.value, "0", Object.keys(elements).join());
assert.match(await editor.command(`why ${payload.memoryReference}`), /module leaks.cjs → sessions\["session 7"\].payload/);
await editor.leave();
subject.end();
