// A new experiment: its spec is checked, and its plan shown, as it is typed.

import { getOnce, getText, request, user } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { card, meter, notice, table } from "../parts.js";

const DRAFT = "rungway.draft";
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

/** @param {import("../app.js").Place} place */
export async function load({ memory, query }) {
  if (memory.text === undefined) {
    const like = encodeURIComponent(query.get("like") ?? "");
    memory.draft = `${DRAFT}.${like}`;
    memory.text =
      sessionStorage.getItem(memory.draft) ??
      (like ? await getText(`/dashboard/experiments/${like}/spec`) : EXAMPLE);
  }
  const { text } = memory;
  return getOnce("/plans", text, async (path) => {
    try {
      return { text, plan: await (await request("POST", path, text)).json() };
    } catch (error) {
      if (![413, 422].includes(error.status)) throw error;
      return { text, faults: error.errors ?? [{ field: "spec", message: error.message }] };
    }
  });
}

/**
 * @param {{text: string, plan?: object, faults?: object[]}} check
 * @param {import("../app.js").Place} place
 */
export function render({ plan, faults }, place) {
  const { memory } = place;
  const oninput = (event) => {
    sessionStorage.setItem(memory.draft, (memory.text = event.target.value));
    memory.key = memory.problem = undefined;
    clearTimeout(memory.typing);
    memory.typing = setTimeout(place.refresh, 250);
  };
  const editor = h(
    "form.card",
    { onsubmit: (event) => start(event, place) },
    h(
      "label",
      "Spec, in YAML or JSON",
      h("textarea", { value: memory.text, oninput, rows: 20, spellcheck: "false" }),
    ),
    h("label", "Your code, as .tar or .tar.gz", h("input", { type: "file", name: "code" })),
    h("small", "Leave it out for a built-in recipe, or for code that the workers have."),
    h("", { role: "alert" }, memory.problem && notice("error", memory.problem)),
    h("button.primary", { disabled: !plan || user().read_only }, "Start"),
  );
  const outcome = plan ? preview(plan) : problems(faults);
  const body = [
    h(".title", h("h1", "New experiment")),
    h(".halves", editor, h("", { role: "status" }, outcome)),
  ];
  return { title: "New experiment", body };
}

/** @param {SubmitEvent} event @param {import("../app.js").Place} place */
async function start(event, { memory, refresh }) {
  event.preventDefault();
  // One key for one text, so a second click or a lost answer starts no second experiment.
  memory.key ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "Idempotency-Key": memory.key };
  const archive = new FormData(event.target).get("code");
  try {
    const code = archive.name && (await (await request("POST", "/code", archive)).json()).id;
    const answer = await request("POST", `/experiments?code=${code}`, memory.text, headers);
    location.hash = `#/experiments/${(await answer.json()).id}`;
  } catch (error) {
    memory.problem = error.message;
    refresh();
  }
}

/** @param {{brackets: object[][], total_steps: number, warnings: string[]}} plan */
function preview({ brackets, total_steps, warnings }) {
  const most = Math.max(...brackets.map((bracket) => bracket[0].trials));
  const rows = brackets.flatMap((bracket, number) =>
    bracket.map(({ trials, steps }, rung) => [
      `${number} ${rung}`,
      rung ? "" : number + 1,
      count(steps),
      count(trials),
      meter(`${trials} trials`, trials / most),
    ]),
  );
  return card(
    "The plan",
    `About ${count(total_steps)} steps in all`,
    warnings.map((warning) => notice("warning", warning)),
    table("The plan", ["Bracket", "To step", "Trials", "Share"], rows),
  );
}

/** @param {{field: string, message: string}[]} faults */
const problems = (faults) =>
  card(
    "The spec has errors",
    null,
    faults.map(({ field, message }) => notice("error", h("code", field), " ", message)),
  );
