// One trial: why it stopped, its attempts, its output and its checkpoint.

import { get, getOnce, getText, request } from "../api.js";
import { h } from "../dom.js";
import { asOnScreen, count, date, duration, show, used } from "../format.js";
import { badge, card, empty, notice, table, trialLink } from "../parts.js";
import { MOST_CHARTS, metricCharts } from "./compare.js";
import { loadCurves } from "./curves.js";

const LOG_CHARACTERS = 200_000;

/** @param {import("../app.js").Place} place */
export async function load({ parts: [id] }) {
  const trial = await get(`/trials/${id}`);
  const experiment = await get(`/dashboard/experiments/${trial.experiment_id}`);
  const { metric } = experiment.spec;
  const metrics = [...new Set([metric, ...Object.keys(trial.metrics)])].slice(0, MOST_CHARTS);
  const version = JSON.stringify([trial.step, trial.state, trial.metrics]);
  const [log, ...curves] = await Promise.all([
    getOnce(
      `/trials/${id}/logs`,
      trial.state === "running" ? String(Date.now()) : version,
      getText,
    ),
    ...metrics.map((name) => loadCurves(experiment.id, version, [trial.number], name)),
  ]);
  return { trial, experiment, metrics, curves, log };
}

/** @param {object} data @param {import("../app.js").Place} place */
export function render({ trial, experiment, metrics, curves, log }, place) {
  const pairs = (title, mapping, digits) => {
    const rows = Object.entries(mapping).map(([name, value]) => [
      name,
      name,
      h("span.wraps", show(value, digits)),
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
    notice(isBad ? "error" : "info", why(trial, experiment.spec)),
    trial.error && card("Traceback", null, h("pre", { tabindex: 0 }, asOnScreen(trial.error))),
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
    checkpoint(trial, place),
  ];
  return { title: `${experiment.name}: trial ${trial.number}`, body };
}

/** @param {object} trial @param {object} spec @returns {string} */
function why({ state, reason, step }, { max_steps }) {
  const at = `step ${count(step)} of ${count(max_steps)}`;
  const stories = {
    failed: step < max_steps ? `It failed in step ${count(step + 1)}` : `It failed at ${at}`,
    pending: `It waits to go on from ${at}`,
    running: `It has trained to ${at}`,
    paused: `It waits at ${at}, and may be promoted`,
    completed:
      step < max_steps ? `It ended by itself at ${at}` : `It trained all ${count(step)} steps`,
  };
  return (
    (stories[state] ?? `It ${state === "stopped" ? "was stopped" : state} at ${at}`) +
    (reason ? `: ${reason}` : ".")
  );
}

/** @param {string} log */
const output = (log) =>
  card(
    "Output",
    log.length > LOG_CHARACTERS && ["Its end. ", h("code", "rungway logs"), " prints all."],
    log
      ? h(
          ".log",
          { tabindex: 0, role: "region", "aria-label": "Output" },
          h("pre", asOnScreen(log.slice(-LOG_CHARACTERS))),
        )
      : empty("It has printed nothing"),
  );

/** @param {object} trial */
function attempts({ attempts }) {
  const rows = attempts.map((each) => [
    ...[each.number, each.number, each.worker, `${each.start_step} to ${each.end_step}`],
    ...[date(each.started_at), duration(each.seconds), badge(each.outcome ?? "running")],
    ...[show(each.usage?.cost, 3), each.usage && used(each.usage, true)],
  ]);
  const head = ["Attempt", "Worker", "Steps", "Started", "Took", "Outcome", "Cost", "Used"];
  return card("Attempts", null, rows.length ? table("Attempts", head, rows) : empty("None yet"));
}

/** @param {object} trial @param {import("../app.js").Place} place */
function checkpoint(trial, { memory, refresh }) {
  const download = (best) => async () => {
    memory.download = "Fetching it…";
    refresh();
    try {
      const file = await (
        await request("GET", `/trials/${trial.id}/checkpoint?best=${best}`)
      ).blob();
      const href = URL.createObjectURL(file);
      h("a", { href, download: `${trial.id}.tar` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      memory.download = null;
    } catch (error) {
      memory.download = error.message;
    }
    refresh();
  };
  const rows = [
    ["Latest", trial.checkpoint_step, trial.checkpoint_url, false],
    ["Best", trial.best_checkpoint_step, trial.best_checkpoint_url, true],
  ]
    .filter(([, , url]) => url)
    .map(([name, step, url, best]) => [
      ...[name, name, step, h("code.wraps", url)],
      h(
        "button",
        { onclick: download(best), "aria-label": `Download the ${name.toLowerCase()}` },
        "Download",
      ),
    ]);
  return card(
    "Checkpoint",
    rows.length > 0 && (memory.download ?? h("code", `rungway checkpoint ${trial.id}`)),
    rows.length
      ? table("Checkpoints", ["Which", "Step", "Where", "File"], rows)
      : empty("None", "It saved nothing, or its checkpoint was dropped to save room."),
  );
}
