// Modal forms, and buttons that send a request.

import { h } from "./dom.js";
import { notice } from "./parts.js";
import { toFailure } from "./values.js";

/** @import { Child, FormEvent, Route } from "../types.js" */

const PROBLEM_MILLISECONDS = 6000;

/**
 * Open a modal form. If `submit` fails, it stays open and shows the error.
 * @param {string} title
 * @param {Child} fields
 * @param {string} action
 * @param {(values: FormData) => Promise<unknown>} submit
 */
export function openDialog(title, fields, action, submit) {
  const problem = h("", { role: "alert" });
  let isSending = false;
  /** @param {FormEvent} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    try {
      await submit(new FormData(event.target));
      dialog.close();
    } catch (error) {
      problem.replaceChildren(notice("error", toFailure(error).message));
    }
    isSending = false;
  };
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Back");
  const buttons = h(".actions", back, h("button.primary", action));
  const form = h("form", { onsubmit }, h("h2", title), fields, problem, buttons);
  const dialog = /** @type {HTMLDialogElement} */ (
    h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form)
  );
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * @param {string} name
 * @param {string} label
 * @param {string} value
 * @param {string} [placeholder]
 */
export const textField = (name, label, value, placeholder) =>
  h("label", label, h("input", { name, value, placeholder, spellcheck: "false" }));

/**
 * Make a button that acts at once. The second click of a double click does nothing, since by then
 * the button may do the opposite.
 * @param {string} text
 * @param {Route} route
 * @param {() => Promise<unknown>} act
 * @param {string} [key]
 */
export function actionButton(text, route, act, key = text) {
  /** @param {MouseEvent} event */
  const onclick = async ({ detail }) => {
    const { viewState } = route;
    if (detail > 1 || viewState.isSending) return;
    Object.assign(viewState, { isSending: true, problem: null });
    await act().catch((error) => showProblem(route, error));
    await route.refresh();
    viewState.isSending = false;
  };
  return h("button", { key, onclick }, text);
}

/**
 * Show why a request failed. An outage passes, so its message does too.
 * @param {Route} route
 * @param {unknown} error
 */
export function showProblem({ viewState }, error) {
  const { message, status = 0 } = toFailure(error);
  viewState.problem = message;
  const clear = () => viewState.problem === message && (viewState.problem = null);
  if (status >= 500) setTimeout(clear, PROBLEM_MILLISECONDS);
}
