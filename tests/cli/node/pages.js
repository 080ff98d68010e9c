// The pages in headless Chromium.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { given } from "./subject.js";

const quiet = ["background-networking", "component-update", "sync", "quic"].map((feature) => `--disable-${feature}`);
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: [...quiet, "--no-first-run"],
  chromiumSandbox: process.getuid() !== 0,
});
const page = await browser.newPage();
page.setDefaultTimeout(120_000);
const complaints = [];
page.on("console", (message) => complaints.push(message.text()));
page.on("pageerror", (error) => complaints.push(error.message));
page.on("request", (request) => request.isNavigationRequest() || complaints.push(`asked for ${request.url()}`));

const section = (title) => page.locator("section", { has: page.getByRole("heading", { name: title }) });
const rows = (title) => section(title).locator("tbody tr").evaluateAll((all) => all.map((row) => [...row.cells].map((it) => it.textContent)));
const area = async (locator) => locator.boundingBox().then(({ width, height }) => width * height);

async function open(file) {
  await page.goto(pathToFileURL(file).href);
  assert.equal(await page.locator("script").count(), 2);
  return page.getByRole("heading", { level: 2 }).allTextContents();
}

assert.deepEqual(await open(given.report), ["Damage", "Suspects", "Threads", "Retained sizes", "Types", "Where the memory is", "Spaces"]);
assert.equal((await rows("Damage")).length, 1);
assert.deepEqual((await rows("Types"))[0].slice(0, 2), [given.type, "20,000"]);
await page.getByPlaceholder("Filter types").fill("PAIR");
assert.deepEqual((await rows("Types")).map(([type]) => type), ["Pair"]);

// One list is three times as long as the other.
const boxes = section("Retained sizes").locator(".cell", { hasText: given.type });
const ratio = (await area(boxes.nth(0))) / (await area(boxes.nth(1)));
assert.ok(Math.abs(ratio - 3) < 0.05, `the areas are as ${ratio} to 1`);
await boxes.nth(1).click({ position: { x: 10, y: 10 } });
assert.deepEqual(await section("Retained sizes").locator(".trail button").allTextContents(), ["All reachable objects", `5,000 × ${given.type}`]);
await boxes.first().hover({ position: { x: 10, y: 10 } });
assert.match(await page.locator(".tip").textContent(), /global short/);

assert.deepEqual(await open(given.plain), ["Where the memory is"]);
assert.match(await page.locator(".note").first().textContent(), /The heap is not shown: no known runtime/);

assert.deepEqual((await open(given.growth)).slice(0, 2), ["Malloc", "Mappings"]);
await section("Malloc").locator(".cell", { hasText: given.grower }).first().click();
assert.match(await section("Malloc").locator(".trail button").last().textContent(), new RegExp(given.grower));

assert.deepEqual((await open(given.trends)).slice(0, 3), ["What grows", "Totals", "Resident, by category"]);
assert.deepEqual(await section("Live heap, by type").locator(".legend code").allTextContents(), [given.type]);
await section("Live heap, by type").locator(".plot").hover();
assert.ok((await page.locator(".tip").textContent()).endsWith(`iB ${given.type}`));

assert.deepEqual(complaints, []);
await browser.close();
