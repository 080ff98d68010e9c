// Has memlab read a .heapsnapshot, and prints the bytes that the first instance of a constructor retains.
"use strict";
const { getFullHeapFromFile } = require("@memlab/heap-analysis");

getFullHeapFromFile(process.argv[2]).then((heap) => {
  const node = heap.getAnyObjectWithClassName(process.argv[3]);
  console.log(String(node?.retainedSize));
});
