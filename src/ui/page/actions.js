// Stopping, cancelling, holding and releasing, each after the user has confirmed it.

import { field, fill, h, notice } from "./dom.js";
import { ask, reason } from "./server.js";

/** @type {Record<Action["kind"], {label: string, effect: string}>} */
const KINDS = {
  stop: { label: "Stop stage", effect: "The stage ends now, and its outputs are read and kept. The job fails, and no later stage starts." },
  cancel: { label: "Cancel job", effect: "The job fails. Any VM that it is using is destroyed, and the outputs that are still in it are lost. Held VMs stay." },
  hold: { label: "Hold VM", effect: "After its stage, the VM is kept for this long, unplugged and paused, if its pool can spare it." },
  retime: { label: "Change hold", effect: "The held VM is destroyed this long from now, even if that is sooner than before." },
  release: { label: "Release VM", effect: "The held VM is destroyed, with all that is in it." },
};

/** @param {string} path @param {string} uid @param {Action} action */
function confirm(path, uid, action) {
  const { label, effect } = KINDS[action.kind];
  const minutes = h("input", { type: "number", min: "1", max: "43200", value: "60", required: true });
  const [outcome, isHold] = [h("div", "region"), ["hold", "retime"].includes(action.kind)];
  const dialog = h("dialog", { ariaLabel: label, onclose: () => dialog.remove() });

  /** @param {SubmitEvent} event */
  async function proceed(event) {
    event.preventDefault();
    try {
      await ask(path, { uid, action, seconds: minutes.valueAsNumber * 60 });
      dialog.close();
    } catch (error) {
      fill(outcome, notice("bad", reason(error)));
    }
  }
  const back = h("button", { type: "button", autofocus: true, onclick: () => dialog.close() }, "Back");
  fill(dialog, h("form", { className: "region", onsubmit: proceed },
    h("h2", {}, `${label} at stage “${action.stage}”?`),
    h("p", {}, effect),
    isHold && field("Minutes", minutes),
    outcome,
    h("span", "end", back, h("button", isHold ? "primary" : "danger", label))));
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {string} path @param {Pick<Job, "uid" | "actions">} job @param {Rights} rights */
export function actionButtons(path, { uid, actions }, rights) {
  const button = (/** @type {Action} */ action) =>
    h("button", { disabled: !rights.annotate, onclick: () => confirm(path, uid, action) }, KINDS[action.kind].label);
  const remark = !rights.annotate && actions.length > 0 && h("span", "quiet", "Your role does not allow what is greyed out");
  return h("span", "end", remark, actions.map(button));
}
