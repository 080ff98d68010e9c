// What the Rust test hands to a script, and a subject program that answers by lines.

import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

export const given = JSON.parse(process.argv[2]);

/** Starts `given.subject`, which ends with its input, and so with this script. */
export async function startSubject() {
  const [program, ...args] = given.subject;
  const child = spawn(program, args, { stdio: ["pipe", "pipe", "inherit"] });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  const line = async () => (await lines.next()).value;
  await line();
  const ask = (order) => {
    child.stdin.write(`${order}\n`);
    return line();
  };
  return { pid: child.pid, ask, addresses: async () => (await ask("addresses")).split(" "), end: () => child.stdin.end() };
}
