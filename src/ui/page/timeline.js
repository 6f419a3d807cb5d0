// Where a job's time went.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { badge } from "./widgets.js";

/** Draws the stages' timelines, all on one scale. @param {Job} job */
export function timeline({ stages, timelines, now }) {
  const ends = (/** @type {Span} */ span) => Math.max(Date.parse(span.end ?? now ?? span.start), Date.parse(span.start));
  const first = Math.min(...timelines.flat().map((span) => Date.parse(span.start)));
  const whole = Math.max(...timelines.flat().map(ends)) - first;
  return stages.map((stage, index) => {
    const spans = (timelines[index] ?? []).map((span) => ({ ...span, length: ends(span) - Date.parse(span.start) }));
    const before = h("span", { share: (Date.parse(spans[0]?.start ?? "") - first) / whole });
    const bars = spans.map(({ activity, length }) => h("span", { className: activity, title: activity, share: length / whole }));
    const legend = spans.map(({ activity, length }) => h("li", activity, h("i"), `${activity === "waiting" ? "queueing and preparing" : activity} ${duration(length / 1000)}`));
    return h("div", "lane",
      h("div", {}, h("strong", {}, stage.name), badge(stage.phase ?? "Skipped", stage.phase ?? "To come")),
      h("div", {}, h("div", "track", before, bars), h("ul", "legend", legend)));
  });
}
