// Keeps Buffers, and a buffer that has been detached. It prints the bytes of its uploads, and Node's own
// count of all array buffers. It needs --expose-gc.
"use strict";

class Upload {
  /** @param {number} size */
  constructor(size) {
    this.body = Buffer.alloc(size, 1);
  }
}

const uploads = Array.from({ length: 300 }, (_, index) => new Upload(100_000 + index));
const detached = new ArrayBuffer(5_000_000);
structuredClone(detached, { transfer: [detached] });
module.exports = { uploads, detached };

process.stdin.resume();
setTimeout(() => {
  // The second collection waits for the first one's sweep of array buffers.
  globalThis.gc?.();
  globalThis.gc?.();
  console.log(`${uploads.reduce((sum, { body }) => sum + body.length, 0)} ${process.memoryUsage().arrayBuffers}`);
});
