// Cancelling, holding and releasing, each after a question.

import { field, fill, h, notice } from "./dom.js";
import { ask, reason } from "./server.js";

/** @type {Record<Action["kind"], {label: string, right: keyof Rights, effect: string}>} */
const KINDS = {
  cancel: { label: "Cancel job", right: "annotate", effect: "The job fails, its VMs are destroyed, and no output is read from them." },
  withdraw: { label: "Cancel job", right: "delete", effect: "The job is waiting, so it is deleted. History keeps any stage that it has run." },
  hold: { label: "Hold VM", right: "annotate", effect: "After its stage, the VM is kept, unplugged and paused, if its pool can spare it." },
  release: { label: "Release VM", right: "annotate", effect: "The held VM is destroyed, with all that is in it." },
};

/** @param {string} path @param {string} uid @param {Action} action */
function confirm(path, uid, action) {
  const { label, effect } = KINDS[action.kind];
  const minutes = h("input", { type: "number", min: "1", max: "43200", value: "60", required: true });
  const [outcome, isHold] = [h("div", "region"), action.kind === "hold"];
  const dialog = h("dialog", { ariaLabel: label, onclose: () => dialog.remove() });

  /** @param {SubmitEvent} event */
  async function proceed(event) {
    event.preventDefault();
    try {
      await ask(path, { uid, action, seconds: minutes.valueAsNumber * 60 });
      if (action.kind === "withdraw") location.assign("/jobs");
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
  const isAllowed = (/** @type {Action} */ action) => rights[KINDS[action.kind].right];
  const button = (/** @type {Action} */ action) =>
    h("button", { disabled: !isAllowed(action), onclick: () => confirm(path, uid, action) }, KINDS[action.kind].label);
  return h("span", "end", !actions.every(isAllowed) && h("span", "quiet", "Your role does not allow what is greyed out"), actions.map(button));
}
