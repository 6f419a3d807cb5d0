// Takes the session key out of the address, and draws the page that the address names.

import { fill, h } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { timeZone } from "./format.js";
import { historyPage } from "./history.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { samplePage } from "./sample.js";
import { sizingPage } from "./sizing.js";
import { empty } from "./widgets.js";

/** Saves the key in the address. Any site can link here with a key of its own, so a key is tested before it is saved. */
async function takeKey() {
  if (!location.hash.startsWith("#key=")) return;
  const key = location.hash.slice("#key=".length);
  history.replaceState(null, "", location.pathname + location.search);
  const answer = await fetch("/api/key", { headers: { "sandpool-key": key } }).catch(() => null);
  if (answer?.ok) localStorage.setItem("key", key);
}

const unknownPage = () => empty("Not found", "The web view has no page at this address.");

await takeKey();
addEventListener("hashchange", takeKey);
// A browser would open a file that misses its target, and this one may be malware.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());

const [, section = "", first = "", job] = location.pathname.split("/");
const tab = document.querySelector(`nav a[href="/${section}"]`);
tab?.setAttribute("aria-current", "page");
document.title = `${job ?? tab?.textContent ?? first.slice(0, 12)} · sandpool`;

/** @type {Record<string, () => Child>} */
const pages = {
  "": fleetPage,
  jobs: () => (job ? jobPage(first, job) : jobsPage()),
  samples: () => samplePage(first),
  history: historyPage,
  sizing: sizingPage,
};
const footer = h("footer", "quiet", `Times are in the zone ${timeZone}.`);
fill(/** @type {HTMLElement} */ (document.querySelector("main")), [(pages[section] ?? unknownPage)(), footer]);
