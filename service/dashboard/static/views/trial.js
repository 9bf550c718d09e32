// One trial: why it stopped, its attempts, its output and its checkpoint.

import { get, getCached, getText, request, user } from "../api.js";
import { h } from "../dom.js";
import {
  OPEN_ENDED,
  cleanOutput,
  formatBytes,
  formatCount,
  formatDate,
  formatDuration,
  formatUsage,
  formatValue,
} from "../format.js";
import { badge, card, empty, footnote, notice, table, trialLink } from "../parts.js";
import { trialControls } from "../steering.js";
import { toFailure } from "../values.js";
import { MAX_CHARTS, metricCharts } from "./compare.js";
import { loadCurves } from "./curves.js";

/** @import { Experiment, Route, Spec, Trial, TrialPage } from "../../types.js" */

const LOG_CHARACTERS = 200_000;

/** @param {Route} route */
export async function load({ captures: [id] }) {
  /** @type {Trial} */
  const trial = await get(`/trials/${id}`);
  /** @type {Experiment} */
  const experiment = await get(`/dashboard/experiments/${trial.experiment_id}`);
  const { metric } = experiment.spec;
  const metrics = [...new Set([metric, ...Object.keys(trial.metrics)])];
  const version = JSON.stringify([trial.step, trial.state, trial.metrics]);
  const [details, log, ...curves] = await Promise.all([
    /** @type {Promise<TrialPage>} */ (
      getCached(`/dashboard/trials/${id}`, version + trial.checkpoint_url)
    ),
    getCached(
      `/trials/${id}/logs`,
      trial.state === "running" ? String(Date.now()) : version,
      getText,
    ),
    ...metrics
      .slice(0, MAX_CHARTS)
      .map((name) => loadCurves(experiment.id, version, [trial.number], name)),
  ]);
  return { trial, details, experiment, metrics, curves, log };
}

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Route} route
 */
export function render({ trial, details, experiment, metrics, curves, log }, route) {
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
      !user()?.read_only && h(".actions", trialControls(trial, experiment, route)),
    ),
    route.viewState.problem && notice("error", route.viewState.problem),
    details.breach && notice("warning", `It is infeasible, and so has no rank: ${details.breach}.`),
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
    details.files.length > 0 &&
      h(".halves", { key: "files" }, files(details), loading(trial, details)),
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
      const [href, download] = [URL.createObjectURL(file), `${trial.id}${best ? "-best" : ""}.tar`];
      Object.assign(document.createElement("a"), { href, download }).click();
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

/** @param {TrialPage} details */
const files = ({ files, file_count }) =>
  card(
    "Files and outputs",
    "In the latest checkpoint",
    table(
      "Files",
      ["File", "Size", "Kind"],
      files.map(({ name, size, is_output }) => [
        ...[name, h("span.wraps", name), formatBytes(size), is_output ? "output" : "state"],
      ]),
    ),
    footnote(files.length < file_count && `These are the first ${files.length} of ${file_count}.`),
  );

/**
 * Show Python that fetches this trial's checkpoint, and reads what it tracked.
 * @param {Trial} trial
 * @param {TrialPage} details
 */
function loading({ id }, { files }) {
  const states = files.filter((file) => !file.is_output).map(({ name }) => name);
  const imports = new Set(["import rungway"]);
  const lines = states.flatMap((file) => {
    const [, name, suffix] = file.match(/^(\w+)\.(pt|pkl)$/) ?? [];
    if (!name) return [];
    imports.add(suffix === "pt" ? "import torch" : "import pickle");
    return suffix === "pt"
      ? `${name}_state = torch.load(folder / "${file}", weights_only=False)`
      : `${name}_state = pickle.loads((folder / "${file}").read_bytes())`;
  });
  if (states.includes("model.pt"))
    lines.push(
      "# Build the model as the trial did, and then:",
      "# model.load_state_dict(model_state)",
    );
  if (states.includes("adapter_config.json"))
    lines.push("# With PEFT: PeftModel.from_pretrained(base, folder)");
  const fetch = `folder = rungway.Client().download_checkpoint("${id}", "${id}")`;
  const code = [...imports, "", fetch, ...lines].join("\n");
  const label = "Code that loads it";
  return card(label, null, h("pre", { tabindex: 0, role: "region", "aria-label": label }, code));
}
