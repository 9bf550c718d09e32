// A new experiment: its spec is checked, and its plan shown, as it is typed.

import { ApiError, getCached, getText, request, user } from "../api.js";
import { h } from "../dom.js";
import { formatCount } from "../format.js";
import { card, meter, notice, table } from "../parts.js";
import { required, toFailure } from "../values.js";

/** @import { FieldError, FieldEvent, FormEvent, Plan, Route } from "../../types.js" */

/** @typedef {{plan?: Plan, errors?: FieldError[]}} SpecCheck */

const DRAFT_KEY = "rungway.draft";
const EXAMPLE = `name: digits
metric: val_accuracy
mode: max
max_steps: 27
space:
  lr:    {type: float, low: 1e-4, high: 1e-1, log: true}
  width: {type: int, low: 32, high: 256, step: 32}
trial:
  recipe: {model: mlp, data: digits}
limits: {trials: 27}
`;

/**
 * @param {Route} route
 * @returns {Promise<SpecCheck>}
 */
export async function load({ viewState, query }) {
  if (viewState.specText === undefined) {
    const like = encodeURIComponent(query.get("like") ?? "");
    viewState.draftKey = `${DRAFT_KEY}.${like}`;
    viewState.specText =
      sessionStorage.getItem(viewState.draftKey) ??
      (like ? await getText(`/dashboard/experiments/${like}/spec`) : EXAMPLE);
  }
  const text = viewState.specText;
  return getCached("/plans", text, async (path) => {
    try {
      return { plan: await (await request("POST", path, text)).json() };
    } catch (error) {
      if (!(error instanceof ApiError && [413, 422].includes(error.status))) throw error;
      return { errors: error.errors ?? [{ field: "spec", message: error.message }] };
    }
  });
}

/**
 * @param {SpecCheck} check
 * @param {Route} route
 */
export function render({ plan, errors = [] }, route) {
  const { viewState } = route;
  /** @param {FieldEvent} event */
  const oninput = (event) => {
    sessionStorage.setItem(required(viewState.draftKey), event.target.value);
    viewState.specText = event.target.value;
    viewState.idempotencyKey = viewState.problem = undefined;
    clearTimeout(viewState.typingTimer);
    viewState.typingTimer = setTimeout(route.refresh, 250);
  };
  const editor = h(
    "form.card",
    { onsubmit: (event) => start(event, route) },
    h(
      "label",
      "Spec, in YAML or JSON",
      h("textarea", { value: viewState.specText, oninput, rows: 20, spellcheck: "false" }),
    ),
    h("label", "Your code, as .tar or .tar.gz", h("input", { type: "file", name: "code" })),
    h("small", "Leave it out for a built-in recipe, or for code that the workers have."),
    h("", { role: "alert" }, viewState.problem && notice("error", viewState.problem)),
    h("button.primary", { disabled: !plan || user()?.read_only }, "Start"),
  );
  const outcome = plan ? preview(plan) : problems(errors);
  const body = [
    h(".title", h("h1", "New experiment")),
    h(".halves", editor, h("", { role: "status" }, outcome)),
  ];
  return { title: "New experiment", body };
}

/**
 * Upload the code, create the experiment and open its page.
 * @param {FormEvent} event
 * @param {Route} route
 */
async function start(event, { viewState, refresh }) {
  event.preventDefault();
  // The key changes only with the text, so a second click or a retry starts no second experiment.
  viewState.idempotencyKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "Idempotency-Key": viewState.idempotencyKey };
  const archive = /** @type {File} */ (new FormData(event.target).get("code"));
  try {
    const code = archive.name && (await (await request("POST", "/code", archive)).json()).id;
    const answer = await request("POST", `/experiments?code=${code}`, viewState.specText, headers);
    location.hash = `#/experiments/${(await answer.json()).id}`;
  } catch (error) {
    viewState.problem = toFailure(error).message;
    refresh();
  }
}

/** @param {Plan} plan */
function preview({ brackets, total_steps, warnings }) {
  const most = Math.max(...brackets.map((bracket) => bracket[0].trials));
  const rows = brackets.flatMap((bracket, number) =>
    bracket.map(({ trials, steps }, rung) => [
      `${number} ${rung}`,
      rung ? "" : number + 1,
      formatCount(steps),
      formatCount(trials),
      meter(`${trials} trials`, trials / most),
    ]),
  );
  return card(
    "The plan",
    `About ${formatCount(total_steps)} steps in all`,
    warnings.map((warning) => notice("warning", warning)),
    table("The plan", ["Bracket", "To step", "Trials", "Share"], rows),
  );
}

/** @param {FieldError[]} errors */
const problems = (errors) =>
  card(
    "The spec has errors",
    null,
    errors.map(({ field, message }) => notice("error", h("code", field), " ", message)),
  );
