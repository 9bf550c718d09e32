// The buttons and dialogs that change an experiment or a trial.

import { get, send } from "./api.js";
import { actionButton, openDialog, textField } from "./dialogs.js";
import { h } from "./dom.js";
import { OPEN_ENDED, formatValue, pluralize } from "./format.js";
import { isLive } from "./parts.js";
import { distributionOf } from "./trials.js";
import { getOwn } from "./values.js";

/** @import { Edge, Experiment, Route, Trial } from "../types.js" */

const LIMITS = {
  trials: "Trials",
  steps: "Steps",
  time: "Time, in seconds or as in 2h",
  cost: "Cost",
  concurrent: "Trials at once",
  failures: "Failures in a row",
};

/**
 * Make a button that opens a dialog. It ignores the second half of a double click, as it may have
 * just moved to where another button was.
 * @param {string} text
 * @param {() => void} open
 * @param {string} [selector]
 */
function opener(text, open, selector = "button") {
  /** @param {MouseEvent} event */
  const onclick = ({ detail }) => detail > 1 || open();
  return h(selector, { key: text, onclick }, text);
}

/**
 * Change the spec, unless someone has changed the `expected` parts of it meanwhile.
 * @param {string} id
 * @param {object} change
 * @param {object} expected
 * @returns {Promise<Pick<Experiment, "state" | "spec">>}
 */
const amend = (id, change, expected) =>
  send("PATCH", `/experiments/${id}`, { ...change, expected });

/**
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function experimentControls(experiment, route) {
  const { id, state, spec, counts } = experiment;
  /** @param {string} action */
  const post = (action) => () => send("POST", `/experiments/${id}/${action}`);
  const [toggle, action] = state === "running" ? ["Pause", "pause"] : ["Resume", "resume"];
  const cancel = () =>
    openDialog(
      "Cancel this experiment?",
      h("p", "A cancelled experiment cannot be resumed or extended. Its results are kept."),
      "Cancel it",
      () => post("cancel")().then(route.refresh),
    );
  const wasLimited = spec.limits.steps || spec.limits.time || spec.limits.cost;
  const hasRunOut = state === "finished" && spec.scheduler.population && !wasLimited;
  return [
    isLive(experiment) && actionButton(toggle, route, post(action), "toggle"),
    state !== "cancelled" && [
      !hasRunOut && opener("Extend", () => extend(experiment, route)),
      spec.max_steps < OPEN_ENDED && opener("Train longer", () => trainLonger(experiment, route)),
      opener("Add a trial", () => addTrial(experiment)),
      counts.failed > 0 &&
        actionButton(`Retry ${counts.failed} failed`, route, post("retry"), "retry"),
    ],
    opener("Tag", () => tag(experiment, route)),
    isLive(experiment) && opener("Cancel", cancel, "button.danger"),
    state !== "running" && opener("Delete", () => remove(experiment), "button.danger"),
  ];
}

/**
 * @param {Trial} trial
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function trialControls(trial, experiment, route) {
  if (experiment.state === "cancelled") return [];
  const retry = () =>
    send("POST", `/experiments/${experiment.id}/retry`, { numbers: [trial.number] });
  const stop = () =>
    openDialog(
      `Stop trial ${trial.number}?`,
      h("p", "It trains no further. Its results so far are kept."),
      "Stop it",
      () => send("POST", `/trials/${trial.id}/stop`).then(route.refresh),
    );
  return [
    trial.state === "failed" && actionButton("Retry", route, retry),
    opener("Clone", () => addTrial(experiment, trial)),
    ["pending", "running", "paused"].includes(trial.state) && opener("Stop", stop, "button.danger"),
  ];
}

/**
 * Make the button that moves one end of a parameter's range.
 * @param {Edge} edge
 * @param {Experiment} experiment
 * @param {Route} route
 */
export const widenButton = ({ parameter, side, bound, wider }, { id }, route) =>
  actionButton(`Widen to ${formatValue(wider)}`, route, () =>
    amend(
      id,
      { ranges: { [parameter]: { [side]: wider } } },
      { space: { [parameter]: { [side]: bound } } },
    ),
  );

/**
 * Ask for new limits. If they do not restart an ended experiment, restore the old ones.
 * @param {Experiment} experiment
 * @param {Route} route
 */
function extend(experiment, { refresh }) {
  const { id, spec, counts } = experiment;
  const fields = Object.entries(LIMITS)
    .filter(([name]) => name !== "trials" || !spec.scheduler.population)
    .map(([name, label]) => textField(name, label, String(spec.limits[name] ?? ""), "not set"));
  const hint = h("p.muted", "Limits are totals: they include what has been used so far.");
  let warnedOf = "";
  openDialog("Extend", [fields, hint], "Apply", async (values) => {
    const limits = Object.fromEntries(
      [...values]
        .map(([name, text]) => [name, String(text).trim()])
        .filter(([name, text]) => text !== String(spec.limits[name] ?? ""))
        .map(([name, text]) => [name, text || null]),
    );
    /** @param {Experiment["spec"]} spec */
    const changedIn = (spec) => ({
      limits: Object.fromEntries(Object.keys(limits).map((n) => [n, spec.limits[n] ?? null])),
    });
    if (!Object.keys(limits).length) throw new Error("Nothing was changed.");
    // The search has gone on since the dialog opened.
    const now = /** @type {Experiment} */ (await get(`/experiments/${id}`));
    const low = limitsBelowUse(now, limits);
    if (low.length && warnedOf !== JSON.stringify(limits) && isLive(now)) {
      warnedOf = JSON.stringify(limits);
      throw new Error(`${low.join("; ")}. That ends the search. Apply again to confirm.`);
    }
    const after = await amend(id, { limits }, changedIn(spec));
    if (!isLive(after) && !isLive(now)) {
      await amend(id, changedIn(spec), changedIn(after.spec));
      const fix = counts.failed ? " Raise “Failures in a row”, or retry the failed trials." : "";
      throw new Error(`These limits allow no more work, so the old ones stay.${fix}`);
    }
    await refresh();
  });
}

/**
 * Describe each limit that is lower than what the experiment has used.
 * @param {Experiment} experiment
 * @param {Record<string, string | null>} limits
 */
function limitsBelowUse({ trials, steps, seconds, usage }, limits) {
  /** @type {Record<string, number>} */
  const units = { s: 1, m: 60, h: 3600, d: 86400 };
  /** @param {string} text */
  const amountOf = (text) =>
    Number(text) ||
    [...text.toLowerCase().matchAll(/([\d.]+)\s*([smhd])/g)].reduce(
      (sum, [, count, unit]) => sum + Number(count) * units[unit],
      0,
    );
  return Object.entries({ trials, steps, time: seconds, cost: usage.cost ?? 0 })
    .filter(([name, used]) => (amountOf(limits[name] ?? "") || used) < used)
    .map(([name, used]) => `The limit on ${name} is below the ${formatValue(used)} already used`);
}

/**
 * @param {Experiment} experiment
 * @param {Route} route
 */
function trainLonger({ id, spec: { max_steps } }, { refresh }) {
  const fields = [
    textField("steps", "Steps of a full training", String(max_steps)),
    h("p.muted", "The best trials go on from their checkpoints. This cannot be undone."),
  ];
  openDialog("Train longer", fields, "Apply", async (values) => {
    const steps = String(values.get("steps")).trim();
    if (Number(steps) === max_steps) throw new Error("Nothing was changed.");
    await amend(id, { max_steps: Number(steps) || steps }, { max_steps });
    await refresh();
  });
}

/**
 * Ask for a new trial's parameters, starting from those of a `parent` if it has one.
 * @param {Experiment} experiment
 * @param {Trial} [parent]
 */
function addTrial({ id, spec }, parent) {
  const names = Object.keys(spec.space).filter((name) => distributionOf(spec, name)?.type);
  /** @param {string} name */
  const before = (name) => JSON.stringify(parent && getOwn(parent.params, name)) ?? "";
  const unset = parent ? "not used" : "drawn at random";
  const fields = names.map((name, at) => {
    const { values, low, high } = distributionOf(spec, name) ?? {};
    if (!values) return textField(String(at), `${name}, ${low} to ${high}`, before(name), unset);
    const options = values.map((v) =>
      h("option", { value: JSON.stringify(v) }, formatValue(v, 17)),
    );
    const blank = !before(name) && h("option", { value: "" }, unset);
    return h("label", name, h("select", { name: at, value: before(name) }, blank, options));
  });
  const saved = parent?.checkpoint_step ?? spec.max_steps;
  const box = h("input", { type: "checkbox", name: "resumes", checked: true });
  const start =
    saved < spec.max_steps && (spec.repeats ?? 1) === 1
      ? h("label.inline", box, `Go on from its checkpoint at step ${saved}`)
      : h("p.muted", "It trains from step 1.");
  const title = parent ? `Clone trial ${parent.number}` : "Add a trial";
  openDialog(title, [fields, start], "Add it", async (values) => {
    const resumes = values.has("resumes");
    // The numbers go as they were typed, since JavaScript would round large ones.
    const params = names.flatMap((name, at) => {
      const text = String(values.get(String(at))).trim();
      if (!text || (resumes && text === before(name))) return [];
      return `${JSON.stringify(name)}: ${isJson(text) ? text : JSON.stringify(Number(text) || text)}`;
    });
    const body = `{"params": {${params.join()}}, "parent": ${resumes ? parent?.number : null}}`;
    /** @type {Trial} */
    const added = await send("POST", `/experiments/${id}/trials`, body);
    location.hash = `#/trials/${added.id}`;
  });
}

/** @param {string} text */
function isJson(text) {
  try {
    return JSON.parse(text) !== undefined;
  } catch {
    return false;
  }
}

/**
 * @param {Experiment} experiment
 * @param {Route} route
 */
function tag({ id, tags }, { refresh }) {
  const field = textField("tags", "Tags, separated by spaces", tags.join(" "));
  openDialog("Tag", field, "Apply", async (values) => {
    const wanted = String(values.get("tags"))
      .split(/[\s,]+/)
      .filter(Boolean);
    await send("POST", `/experiments/${id}/tags`, {
      add: wanted.filter((each) => !tags.includes(each)),
      remove: tags.filter((each) => !wanted.includes(each)),
    });
    await refresh();
  });
}

/** @param {Experiment} experiment */
function remove({ id, name, trials }) {
  const what = `${name}, with its ${pluralize(trials, "trial")} and their checkpoints`;
  openDialog(
    "Delete this experiment?",
    h("p", `This deletes ${what}, for good.`),
    "Delete it",
    async () => {
      await send("DELETE", `/experiments/${id}`);
      location.hash = "#/";
    },
  );
}
