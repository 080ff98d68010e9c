// Leaks native memory from three functions. For each line, a count, each of them makes so many Buffers.
// It needs --allow-natives-syntax, with which it keeps the three in the interpreter, in baseline code and in optimised code.
"use strict";

/** @type {Buffer[]} */
const kept = [];

function interpreted() {
  kept.push(Buffer.alloc(10_001));
}

function baseline() {
  kept.push(Buffer.alloc(20_002));
}

function optimised() {
  kept.push(Buffer.alloc(30_003));
}

/** @param {string} line */
function serve(line) {
  for (let round = 0; round < +line; round++) {
    // A new closure in each round, and collections that move the earlier ones.
    [interpreted, baseline, optimised].forEach(function each(leak) {
      leak();
    });
    if (round % 50 === 0) globalThis.gc?.();
  }
  console.log("ok");
}

const tier = new Function(
  "serve, interpreted, baseline, optimised",
  `%NeverOptimizeFunction(serve); %NeverOptimizeFunction(interpreted); %NeverOptimizeFunction(baseline);
   %PrepareFunctionForOptimization(optimised); baseline(); optimised(); optimised();
   %CompileBaseline(baseline); %OptimizeFunctionOnNextCall(optimised); optimised();`,
);
tier(serve, interpreted, baseline, optimised);
require("node:readline").createInterface({ input: process.stdin }).on("line", serve);
console.log("ready");
