// The pools, each as a map of its slots.

import { address, badge, empty, h, link, notice, region, stats, table } from "./dom.js";
import { live } from "./server.js";

/** @type {Record<SlotState, string>} */
const SIGNS = { leased: "■", held: "◆", preparing: "▲", warm: "●", cleaning: "▼", blocked: "×", free: "·" };
const MOST_TILES = 96;

/** @param {Run} run */
function tiles({ state, first, count }) {
  return Array.from({ length: count }, (_, index) => {
    const [className, sign] = [`slot ${state}`, h("span", { ariaHidden: "true" }, SIGNS[state])];
    if (first === null) return h("span", { className, title: state }, sign);
    const [vmid, title] = [first + index, `${first + index}: ${state}`];
    return h("a", { className, title, ariaLabel: title, href: address("/history", { vmid }) }, sign, vmid);
  });
}

/** Draws a whole run as one element, with one character for each slot, so that a large pool costs little. @param {Run} run */
function signs({ state, first, count }) {
  const title = first === null ? state : `${first} to ${first + count - 1}: ${state}`;
  return h("span", { className: state, title }, SIGNS[state].repeat(count));
}

/** @param {Run[]} slots @param {number} capacity */
function slotMap(slots, capacity) {
  const legend = Object.entries(SIGNS).map(([state, sign]) => {
    const count = slots.reduce((sum, run) => sum + (run.state === state ? run.count : 0), 0);
    return count > 0 && h("li", state, h("b", {}, sign), ` ${count.toLocaleString()} ${state}`);
  });
  const map = capacity > MOST_TILES
    ? h("div", { className: `signs ${capacity > 2000 ? "dense" : ""}`, ariaHidden: "true" }, slots.map(signs))
    : h("div", "tiles", slots.map(tiles));
  return [map, h("ul", "legend", legend)];
}

/** @param {Pool} pool */
function card({ summary, problems, slots, terms }) {
  const { name, vmidRange, capacity, nodes = [], namespaces = [] } = summary;
  const ready = summary.conditions?.find((condition) => condition.type === "Ready");
  const tone = ready?.status !== "True" ? "failed" : ready.reason === "Available" ? "succeeded" : "queued";
  const shares = namespaces.map((used, index) => {
    const namespace = link(address("/jobs", { namespace: used.name }), used.name);
    return [namespace, used.leased, used.queued, terms[index]?.max, terms[index]?.weight];
  });
  return h("section", "card",
    h("div", "heading",
      h("h2", {}, name),
      badge(tone, ready?.reason ?? "Not seen yet"),
      h("span", "quiet", `vmids ${vmidRange.min}–${vmidRange.max}`),
      h("span", "end", link(address("/history", { pool: name }), "History"), link(address("/sizing", { pool: name }), "Sizing"))),
    problems.map(({ grave, message }) => notice(grave ? "bad" : "warning", message)),
    h("div", "beside",
      h("div", "region",
        stats([
          ["Leased", `${summary.leased.toLocaleString()} of ${capacity.toLocaleString()}`],
          ["Queued", summary.queued.toLocaleString()],
          ["Warm", `${summary.warm} of ${summary.warmTarget}`],
        ]),
        slotMap(slots, capacity)),
      h("div", "region",
        nodes.length > 0 && table(["Node", "State", "VMs", "Leased"], nodes.map((node) => [node.name, node.state, node.vms, node.leased])),
        shares.length > 0 && table(["Namespace", "Leased", "Queued", "Limit", "Weight"], shares))));
}

export function fleetPage() {
  const fleet = region((/** @type {Fleet} */ { pools, missingPools }) => [
    missingPools.map((problem) => notice("bad", problem)),
    pools.length ? pools.map(card) : empty("No pools yet", "Apply a VmPool, such as those in examples/pools.yaml, and it shows here."),
  ]);
  return [h("h1", {}, "Fleet"), live(() => "/fleet", fleet.element, fleet.show, 1000).element];
}
