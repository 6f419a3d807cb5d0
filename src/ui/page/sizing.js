// How a pool has fared, and how it would at other sizes.

import { fill, h, widget } from "./dom.js";
import { address, duration, moment } from "./format.js";
import { field, filters, query } from "./forms.js";
import { live } from "./server.js";
import { card, empty, notice, table } from "./widgets.js";

/** @param {string} title @param {Advice["periods"]} periods @param {"mostSlotsUsed" | "p95WaitSeconds"} measure @param {(value: number) => string} format */
function chart(title, periods, measure, format) {
  const most = Math.max(...periods.map((period) => period[measure]));
  const bars = periods.map((period) => h("span", { title: `${moment(period.start * 1000)}: ${format(period[measure])}`, share: period[measure] / most }));
  const ends = [periods[0], periods.at(-1)].map((period) => period && h("span", {}, moment(period.start * 1000)));
  return h("section", "card",
    h("div", "heading", h("h2", {}, title), h("span", "quiet end", `at most ${format(most)}`)),
    h("div", { className: `chart ${measure}`, role: "img", ariaLabel: `${title}, over time` }, bars),
    h("div", "axis quiet", ends));
}

/** @param {Advice} advice */
function patchCard({ patch, aboutThePatch }) {
  const copy = h("button", { onclick: () => navigator.clipboard.writeText(patch ?? "").then(() => fill(copy, "Copied")) }, "Copy");
  return h("section", "card",
    h("div", "heading", h("h2", {}, "The change, for Git"), patch && h("span", "end", copy)),
    patch ? h("pre", { tabIndex: 0 }, patch) : notice("warning", "No range of that size is free."),
    aboutThePatch.map((remark) => h("p", {}, remark)));
}

/** @param {Advice} advice */
function draw(advice) {
  const { verdict, meetsTarget, needs, caveat, leases, sizes, periods } = advice;
  const longest = Math.max(...sizes.map(({ p95WaitSeconds }) => p95WaitSeconds));
  const rows = sizes.map(({ size, waits, p95WaitSeconds, marks }) => ({
    key: size,
    cells: [[size, marks.length > 0 && h("strong", {}, ` ← ${marks.join(", ")}`)], ...waits, h("span", { className: "bar", share: p95WaitSeconds / longest })],
  }));
  return [
    h("section", "card",
      notice(meetsTarget ? "good" : "warning", h("strong", {}, verdict)),
      needs.map((need) => h("p", {}, need)),
      h("p", "quiet", `This replays ${leases.toLocaleString()} leases. `, caveat)),
    h("div", "beside even",
      chart("Slots in use", periods, "mostSlotsUsed", String),
      chart("Wait for a slot, 95th percentile", periods, "p95WaitSeconds", duration),
      card("The wait at other sizes", table(["Slots", "Mean", "95% within", ""], rows)),
      patchCard(advice)),
  ];
}

/** @param {string[]} pools */
function adviser(pools) {
  function question() {
    const { pool = pools[0] ?? "", days = "30", wait = "60" } = query();
    const since = new Date(Date.now() - (Math.min(Math.abs(Number(days)), 36_500) || 30) * 86_400_000).toISOString();
    return address(`/pools/${encodeURIComponent(pool)}/sizing`, { since, targetWaitSeconds: wait });
  }
  const answer = live(question, draw);
  const form = filters(answer.refresh,
    field("Pool", h("select", { name: "pool" }, pools.map((name) => h("option", {}, name)))),
    field("Days of history", h("input", { name: "days", type: "number", min: "1", value: "30", placeholder: "30" })),
    field("Target wait, in seconds", h("input", { name: "wait", type: "number", min: "0", value: "60", placeholder: "60" })));
  return { element: h("div", "region", form, answer.element) };
}

/** @param {Fleet} fleet */
function start({ pools }) {
  if (!pools.length) return empty("No pools yet", "Sizing replays the history of a pool.");
  return widget("adviser", () => adviser(pools.map(({ summary }) => summary.name)));
}

export const sizingPage = () => [h("h1", {}, "Sizing"), live(() => "/fleet", start).element];
