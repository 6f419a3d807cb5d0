// Stopping, cancelling, holding and releasing, each after the user has confirmed it.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";
import { field } from "./forms.js";
import { ask, reason } from "./server.js";
import { notice, openDialog } from "./widgets.js";

/** @type {Record<Action["kind"], string>} */
const LABELS = { stop: "Stop stage", cancel: "Cancel job", hold: "Hold VM", retime: "Change hold", release: "Release VM" };

/** @param {JobContext} context @param {Offer} offer */
function confirm({ path, uid }, { action, effect: [effect, ...losses] }) {
  const minutes = h("input", { type: "number", min: "1", max: "43200", value: "60", required: true });
  const [label, outcome, isHold] = [LABELS[action.kind], h("div", "region"), ["hold", "retime"].includes(action.kind)];
  openDialog(label, "question", (close) => {
    /** @param {SubmitEvent} event */
    function onsubmit(event) {
      event.preventDefault();
      ask(path, { uid, action, seconds: minutes.valueAsNumber * 60 }).then(close, (error) => fill(outcome, notice("bad", reason(error))));
    }
    return h("form", { className: "region", onsubmit },
      h("h2", {}, `${label} at stage “${action.stage}”?`),
      h("p", {}, effect),
      losses.map((loss) => notice("warning", sentence(loss))),
      isHold && field("Minutes", minutes),
      outcome,
      h("span", "end", h("button", { type: "button", autofocus: true, onclick: close }, "Back"), h("button", isHold ? "primary" : "danger", label)));
  });
}

/** @param {JobContext} context @param {Offer[]} offers */
export function actionButtons(context, offers) {
  const disabled = !context.rights.annotate;
  /** @param {Offer} offer */
  function button(offer) {
    const { kind, stage } = offer.action;
    const isAmbiguous = offers.some(({ action }) => action.stage !== stage);
    return h("button", { key: `${kind} ${stage}`, disabled, onclick: () => confirm(context, offer) }, LABELS[kind], isAmbiguous && ` (${stage})`);
  }
  return h("span", "end", disabled && offers.length > 0 && h("span", "quiet", "Your role does not allow what is greyed out"), offers.map(button));
}
