// The pools, each as a map of its slots.

import { h } from "./dom.js";
import { address, sentence } from "./format.js";
import { live } from "./server.js";
import { badge, empty, link, namedValues, notice, staleNotice, table } from "./widgets.js";

/** @type {Record<SlotState, string>} */
const SIGNS = { leased: "■", held: "◆", preparing: "▲", warm: "●", cleaning: "▼", blocked: "×", free: "·" };
const MOST_TILES = 96;
const MOST_LINKS = 2000;

/** The figure "Free" counts what a job can get now, warm VMs included, so a slot with no VM has another name. @param {string} state */
const nameOf = (state) => (state === "free" ? "empty" : state);

/** @param {SlotRun} run @param {(vmid?: number) => Child} label */
function eachSlot({ state, first, count }, label) {
  return Array.from({ length: count }, (_, index) => {
    const className = `slot ${state}`;
    if (first === null) return h("span", { className, title: nameOf(state) }, label());
    const vmid = first + index;
    const title = `${vmid}: ${nameOf(state)}`;
    return h("a", { key: vmid, className, title, ariaLabel: title, href: address("/history", { vmid }) }, label(vmid));
  });
}

/** Draws a whole run as one element, so that a vast pool costs little. @param {SlotRun} run @param {string} pool */
function wholeRun({ state, first, count }, pool) {
  const title = first === null ? nameOf(state) : `${first} to ${first + count - 1}: ${nameOf(state)}`;
  return h("a", { className: state, title, ariaLabel: title, href: address("/history", { pool }) }, SIGNS[state].repeat(count));
}

/** @param {Pool} pool */
function slotMap({ summary, slots, size }) {
  const legend = Object.entries(SIGNS).map(([state, sign]) => {
    const count = slots.reduce((sum, run) => sum + (run.state === state ? run.count : 0), 0);
    return count > 0 && h("li", state, h("b", {}, sign), ` ${count.toLocaleString()} ${nameOf(state)}`);
  });
  const tiles = (/** @type {SlotRun} */ run) => eachSlot(run, (vmid) => [h("span", { ariaHidden: "true" }, SIGNS[run.state]), vmid]);
  const signs = (/** @type {SlotRun} */ run) =>
    size > MOST_LINKS && (run.state === "free" || run.count > MOST_LINKS) ? wholeRun(run, summary.name) : eachSlot(run, () => SIGNS[run.state]);
  const map = size > MOST_TILES ? h("div", `signs ${size > MOST_LINKS ? "dense" : ""}`, slots.map(signs)) : h("div", "tiles", slots.map(tiles));
  return [map, h("ul", "legend", legend)];
}

/** @param {Pool} pool */
function toneOf({ state, problems }) {
  if (state === "Available") return "succeeded";
  return problems.some(({ grave }) => grave) ? "failed" : "warning";
}

/** @param {Pool} pool */
function poolCard(pool) {
  const { summary, size, state, problems, terms } = pool;
  const { name, vmidRange, nodes = [], namespaces = [] } = summary;
  const nodeRows = nodes.map((node) => ({ key: node.name, cells: [node.name, node.state, node.vms, node.leased] }));
  const shareRows = namespaces.map((used, index) => ({
    key: used.name,
    cells: [link(address("/jobs", { namespace: used.name }), used.name), used.leased, used.queued, terms[index]?.max, terms[index]?.weight],
  }));
  return h("section", { key: name, className: `card ${state === "Stale" ? "stale" : ""}` },
    h("div", "heading",
      h("h2", {}, name),
      badge(toneOf(pool), state ?? "Not seen yet"),
      h("span", "quiet", `vmids ${vmidRange.min}–${vmidRange.max}`),
      h("span", "end", link(address("/history", { pool: name }), "History"), link(address("/sizing", { pool: name }), "Sizing"))),
    problems.map(({ grave, message }) => notice(grave ? "bad" : "warning", sentence(message))),
    h("div", "beside",
      h("div", "region",
        namedValues("figures", [
          ["Leased", `${summary.leased.toLocaleString()} of ${size.toLocaleString()}`],
          ["Free", summary.free.toLocaleString()],
          ["Queued", summary.queued.toLocaleString()],
          ["Warm", `${summary.warm} of ${summary.warmTarget}`],
        ]),
        slotMap(pool)),
      h("div", "region",
        nodeRows.length > 0 && table(["Node", "State", "VMs", "Leased"], nodeRows),
        shareRows.length > 0 && table(["Namespace", "Leased", "Queued", "Limit", "Weight"], shareRows))));
}

/** @param {Fleet} fleet */
function draw({ pools, missingPools, stale, limit, unseenJobs }) {
  return [
    staleNotice(stale),
    stale && unseenJobs > 0 && notice("warning", link("/jobs", `Jobs that the controller has not seen: ${unseenJobs.toLocaleString()}`)),
    (stale || missingPools.length > 0) && limit && notice("plain", limit),
    missingPools.map((problem) => notice("bad", sentence(problem))),
    pools.length ? pools.map(poolCard) : empty("No pools yet", "Apply a VmPool, such as those in examples/pools.yaml, and it shows here."),
  ];
}

export const fleetPage = () => [h("h1", {}, "Fleet"), live(() => "/fleet", draw, 1000).element];
