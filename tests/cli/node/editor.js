// Microsoft's DAP test client, with every message of the adapter checked against the protocol's schema.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { DebugClient } from "@vscode/debugadapter-testsupport";
import Ajv from "ajv-draft-04";
import { given } from "./subject.js";

const ajv = new Ajv({ strict: false, validateFormats: false }).addSchema(JSON.parse(readFileSync(given.schema)), "dap");

function definitionOf({ type, event, command, success }) {
  const capital = (name) => name[0].toUpperCase() + name.slice(1);
  if (type === "event") return `${capital(event)}Event`;
  if (!success) return "ErrorResponse";
  return command.includes(".") ? "Response" : `${capital(command)}Response`;
}

export class Editor extends DebugClient {
  messages = [];

  static async start() {
    const editor = new Editor("", "", "tospace");
    editor.defaultTimeout = 120_000;
    editor.adapter = spawn(given.tospace, ["dap"], { stdio: ["pipe", "pipe", "inherit"] });
    editor.exit = once(editor.adapter, "exit");
    editor.connect(editor.adapter.stdout, editor.adapter.stdin);
    const wishes = { supportsInvalidatedEvent: true, supportsMemoryEvent: true, supportsProgressReporting: true };
    await editor.during("initialized", () => editor.initializeRequest({ adapterID: "tospace", ...wishes }));
    return editor;
  }

  dispatch(text) {
    const message = JSON.parse(text);
    const fits = ajv.getSchema(`dap#/definitions/${definitionOf(message)}`);
    assert.ok(fits(message), `${text}: ${ajv.errorsText(fits.errors)}`);
    assert.equal(message.seq, this.messages.push(message));
    super.dispatch(text);
  }

  /** The body of the next such event, once `act` has been done. */
  async during(event, act) {
    const [[{ body }]] = await Promise.all([once(this, event), act()]);
    return body;
  }

  async body(command, args) {
    return (await this.send(command, args)).body;
  }

  async command(expression) {
    return (await this.body("evaluate", { expression, context: "repl" })).result;
  }

  /** The children of a scope or a variable, by name. */
  async expand({ variablesReference }, page) {
    const { variables } = await this.body("variables", { variablesReference, ...page });
    return Object.fromEntries(variables.map((variable) => [variable.name, variable]));
  }

  async scope(threadId, name) {
    const { stackFrames } = await this.body("stackTrace", { threadId, levels: 1 });
    const { scopes } = await this.body("scopes", { frameId: stackFrames[0].id });
    return this.expand(scopes.find((scope) => scope.name === name));
  }

  output(category) {
    return this.messages.filter((it) => it.event === "output" && it.body.category === category).map((it) => it.body.output).join("");
  }

  async leave(args = {}) {
    await this.disconnectRequest(args);
    assert.deepEqual(await this.exit, [0, null]);
  }
}
