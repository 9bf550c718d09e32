// A new experiment: its spec is checked, and its plan shown, as it is typed.

import { ApiError, get, getCached, getText, request, user } from "../api.js";
import { showProblem } from "../dialogs.js";
import { h } from "../dom.js";
import { formatBytes, formatCount } from "../format.js";
import { card, meter, notice, table } from "../parts.js";

/** @import { FieldError, FieldEvent, FormEvent, Plan, Route } from "../../types.js" */

/** @typedef {{plan?: Plan, errors?: FieldError[]}} SpecCheck */

const DRAFT_KEY = "rungway.draft";
const MAX_UPLOAD_BYTES = 110 * 2 ** 20;
const NEVER_SENT = /(^|\/)(\.git|\.rungway|node_modules|__pycache__|\.env)(\/|$)/;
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
  const like = encodeURIComponent(query.get("like") ?? "");
  if (viewState.specText === undefined || viewState.like !== like) {
    viewState.specText = like
      ? await getText(`/dashboard/experiments/${like}/spec`)
      : (sessionStorage.getItem(DRAFT_KEY) ?? EXAMPLE);
    Object.assign(viewState, { like, idempotencyKey: undefined });
  }
  await get("/experiments?limit=1"); // This notices an outage, or a revoked token.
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
    if (!viewState.like) sessionStorage.setItem(DRAFT_KEY, event.target.value);
    viewState.specText = event.target.value;
    viewState.idempotencyKey = viewState.problem = undefined;
    clearTimeout(viewState.typingTimer);
    viewState.typingTimer = setTimeout(route.refresh, 250);
  };
  /** @param {object} kind */
  const fileField = (kind) => {
    /** @param {FieldEvent} event */
    const onchange = ({ target }) => {
      for (const other of target.form?.querySelectorAll("input") ?? [])
        if (other !== target) other.value = "";
      viewState.idempotencyKey = viewState.problem = undefined;
    };
    return h("input", { type: "file", name: "code", onchange, ...kind });
  };
  const editor = h(
    "form.card",
    { onsubmit: (event) => start(event, route) },
    h(
      "label",
      "Spec, in YAML or JSON",
      h("textarea", { value: viewState.specText, oninput, rows: 20, spellcheck: "false" }),
    ),
    h("label", "Your code: files, a .zip or a .tar.gz", fileField({ multiple: true })),
    h("label", "Or its whole folder", fileField({ webkitdirectory: true })),
    h("small", "Leave it out for a built-in recipe, or for code that the workers have."),
    h("", { role: "alert" }, viewState.problem && notice("error", viewState.problem)),
    h(
      "button.primary",
      { disabled: !plan || user()?.read_only || Boolean(viewState.progress) },
      viewState.progress ?? "Start",
    ),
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
async function start(event, route) {
  event.preventDefault();
  const { viewState, refresh } = route;
  if (viewState.progress) return;
  // The key changes only with the form, so a retry starts no second experiment.
  viewState.idempotencyKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "Idempotency-Key": viewState.idempotencyKey };
  const picked = /** @type {File[]} */ (new FormData(event.target).getAll("code"));
  const upload = bundle(
    picked.filter((file) => file.name),
    viewState.specText ?? "",
  );
  viewState.progress = upload ? `Uploading ${formatBytes(upload.size)}…` : "Starting…";
  viewState.problem = null;
  route.setQuery({});
  try {
    if (upload && upload.size > MAX_UPLOAD_BYTES)
      throw new Error(`The code is ${formatBytes(upload.size)}. Give data through \`inputs\`.`);
    const code = upload && (await (await request("POST", "/dashboard/code", upload)).json()).id;
    const path = `/experiments?code=${code ?? ""}`;
    const answer = await request("POST", path, viewState.specText, headers);
    location.hash = `#/experiments/${(await answer.json()).id}`;
  } catch (error) {
    showProblem(route, error);
    viewState.progress = null;
    refresh();
  }
}

/**
 * Join the files into one upload. What the service would drop anyway, and is large or secret, stays.
 * @param {File[]} files
 * @param {string} spec
 */
function bundle(files, spec) {
  /** @param {File} file */
  const pathOf = (file) => file.webkitRelativePath || file.name;
  const environments = files
    .map(pathOf)
    .flatMap((path) => path.match(/^(.*\/)(pyvenv\.cfg$|conda-meta\/)/)?.[1] ?? []);
  const folders = [...new Set(environments)];
  const kept = files.filter(
    (file) => !NEVER_SENT.test(pathOf(file)) && !folders.some((f) => pathOf(file).startsWith(f)),
  );
  const listing = JSON.stringify({ spec, files: kept.map((file) => [pathOf(file), file.size]) });
  return files.length ? new Blob([listing, "\n", ...kept]) : null;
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
