// One trial: why it stopped, its attempts, its output and its checkpoint.

import { get, getCached, getText, request } from "../api.js";
import { h } from "../dom.js";
import {
  OPEN_ENDED,
  cleanOutput,
  formatCount,
  formatDate,
  formatDuration,
  formatUsage,
  formatValue,
} from "../format.js";
import { badge, card, empty, notice, table, trialLink } from "../parts.js";
import { toFailure } from "../values.js";
import { MAX_CHARTS, metricCharts } from "./compare.js";
import { loadCurves } from "./curves.js";

/** @import { Experiment, Route, Spec, Trial } from "../../types.js" */

const LOG_CHARACTERS = 200_000;

/** @param {Route} route */
export async function load({ captures: [id] }) {
  /** @type {Trial} */
  const trial = await get(`/trials/${id}`);
  /** @type {Experiment} */
  const experiment = await get(`/dashboard/experiments/${trial.experiment_id}`);
  const { metric } = experiment.spec;
  const metrics = [...new Set([metric, ...Object.keys(trial.metrics)])].slice(0, MAX_CHARTS);
  const version = JSON.stringify([trial.step, trial.state, trial.metrics]);
  const [log, ...curves] = await Promise.all([
    getCached(
      `/trials/${id}/logs`,
      trial.state === "running" ? String(Date.now()) : version,
      getText,
    ),
    ...metrics.map((name) => loadCurves(experiment.id, version, [trial.number], name)),
  ]);
  return { trial, experiment, metrics, curves, log };
}

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Route} route
 */
export function render({ trial, experiment, metrics, curves, log }, route) {
  /**
   * @param {string} title
   * @param {Record<string, unknown>} mapping
   * @param {number} [digits]
   */
  const pairs = (title, mapping, digits) => {
    const rows = Object.entries(mapping).map(([name, value]) => [
      name,
      name,
      h("span.wraps", formatValue(value, digits)),
    ]);
    return card(title, null, rows.length ? table(title, ["Name", "Value"], rows) : empty("None"));
  };
  const origin = trial.parent
    ? ["a clone of ", trialLink(trial.parent), ` from step ${trial.start_step}`]
    : `proposed by ${trial.origin}`;
  const isBad = ["failed", "diverged"].includes(trial.state);
  const body = [
    h(
      ".title",
      h(
        "",
        h("h1", `Trial ${trial.number} `, badge(trial.state)),
        h(
          "p.muted",
          h("a", { href: `#/experiments/${experiment.id}` }, experiment.name),
          " · ",
          origin,
          trial.data_wait !== null && ` · waited for data ${Math.round(100 * trial.data_wait)}%`,
        ),
      ),
    ),
    notice(isBad ? "error" : "info", describeState(trial, experiment.spec)),
    trial.error && card("Traceback", null, h("pre", { tabindex: 0 }, cleanOutput(trial.error))),
    h(
      ".halves",
      { key: "values" },
      pairs("Parameters", trial.params, 17),
      pairs("Latest metrics", trial.metrics),
    ),
    Object.keys(trial.notes).length > 0 && pairs("Notes", trial.notes, 17),
    metricCharts(experiment.id, metrics, curves, [trial.number]),
    output(log),
    attempts(trial),
    checkpoint(trial, route),
  ];
  return { title: `${experiment.name}: trial ${trial.number}`, body };
}

/**
 * @param {Trial} trial
 * @param {Spec} spec
 */
function describeState({ state, reason, step }, { max_steps }) {
  const whole = max_steps < OPEN_ENDED ? ` of ${formatCount(max_steps)}` : "";
  const at = `step ${formatCount(step)}${whole}`;
  /** @type {Record<string, string | undefined>} */
  const sentences = {
    failed: step < max_steps ? `It failed in step ${formatCount(step + 1)}` : `It failed at ${at}`,
    pending: `It is waiting to resume from ${at}`,
    running: `It has trained to ${at}`,
    paused: `It is paused at ${at}, and may be promoted`,
    completed:
      step < max_steps
        ? `It ended by itself at ${at}`
        : `It trained all ${formatCount(step)} steps`,
  };
  return (
    (sentences[state] ?? `It ${state === "stopped" ? "was stopped" : state} at ${at}`) +
    (reason ? `: ${reason}` : ".")
  );
}

/** @param {string} log */
const output = (log) =>
  card(
    "Output",
    log.length > LOG_CHARACTERS && [
      "Only the end is shown. ",
      h("code", "rungway logs"),
      " prints it all.",
    ],
    log
      ? h(
          ".log",
          { tabindex: 0, role: "region", "aria-label": "Output" },
          h("pre", cleanOutput(log.slice(-LOG_CHARACTERS))),
        )
      : empty("No output"),
  );

/** @param {Trial} trial */
function attempts({ attempts }) {
  const rows = attempts.map((each) => [
    ...[each.number, each.number, each.worker, `${each.start_step} to ${each.end_step}`],
    ...[
      formatDate(each.started_at),
      formatDuration(each.seconds),
      badge(each.outcome ?? "running"),
    ],
    ...[formatValue(each.usage?.cost, 3), each.usage && formatUsage(each.usage, true)],
  ]);
  const head = ["Attempt", "Worker", "Steps", "Started", "Took", "Outcome", "Cost", "Used"];
  return card("Attempts", null, rows.length ? table("Attempts", head, rows) : empty("None yet"));
}

/**
 * @param {Trial} trial
 * @param {Route} route
 */
function checkpoint(trial, { viewState, refresh }) {
  /** @param {boolean} best */
  const download = (best) => async () => {
    viewState.downloadStatus = "Downloading…";
    refresh();
    try {
      const file = await (
        await request("GET", `/trials/${trial.id}/checkpoint?best=${best}`)
      ).blob();
      const href = URL.createObjectURL(file);
      Object.assign(document.createElement("a"), { href, download: `${trial.id}.tar` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      viewState.downloadStatus = null;
    } catch (error) {
      viewState.downloadStatus = toFailure(error).message;
    }
    refresh();
  };
  const rows = [
    { name: "Latest", step: trial.checkpoint_step, url: trial.checkpoint_url, best: false },
    { name: "Best", step: trial.best_checkpoint_step, url: trial.best_checkpoint_url, best: true },
  ]
    .filter(({ url }) => url)
    .map(({ name, step, url, best }) => [
      ...[name, name, step, h("code.wraps", url)],
      h(
        "button",
        { onclick: download(best), "aria-label": `Download the ${name.toLowerCase()}` },
        "Download",
      ),
    ]);
  return card(
    "Checkpoint",
    rows.length > 0 && (viewState.downloadStatus ?? h("code", `rungway checkpoint ${trial.id}`)),
    rows.length
      ? table("Checkpoints", ["Checkpoint", "Step", "Location", "File"], rows)
      : empty("None", "The trial saved nothing, or its checkpoint was deleted to save space."),
  );
}
