// The service of the hunt in docs/node.md. It listens on the port that is its argument, or on any, and prints its URL.
"use strict";
const { EventEmitter } = require("node:events");
const http = require("node:http");

const prices = new EventEmitter().setMaxListeners(0);

/** @param {http.IncomingMessage} request @param {http.ServerResponse} response */
function quote(request, response) {
  const lines = Array.from({ length: 20 }, (_, item) => ({ item, price: 10 }));
  prices.on("change", function reprice() {
    if (!response.writableEnded) lines.forEach((line) => line.price++);
  });
  response.end(JSON.stringify({ order: request.url, lines }));
}

const server = http.createServer(quote).listen(Number(process.argv[2] ?? 0), "127.0.0.1", () => {
  console.log(`http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`);
});
