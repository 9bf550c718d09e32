// One experiment: its heading, its controls, and the tab that is open.

import { ApiError, get, getText, user } from "../api.js";
import { loadPlotly } from "../charts.js";
import { h } from "../dom.js";
import {
  OPEN_ENDED,
  formatCount,
  formatDate,
  formatDuration,
  formatUsage,
  formatValue,
  pluralize,
} from "../format.js";
import { badge, card, isLive, meter, notice, tile, timeLeft, trialLink } from "../parts.js";
import { experimentControls } from "../steering.js";
import * as compare from "./compare.js";
import * as curves from "./curves.js";
import * as family from "./family.js";
import * as front from "./front.js";
import * as leaderboard from "./leaderboard.js";
import * as league from "./league.js";
import * as parameters from "./parameters.js";
import * as timeline from "./timeline.js";

/** @import { EarlyRungs, Experiment, Route, Standing, Tab } from "../../types.js" */

/** @type {Tab} */
const specTab = {
  load: ({ id }) => getText(`/dashboard/experiments/${id}/spec`),
  /** @param {string} text */
  render: (text, { id }) =>
    card(
      "The spec",
      h("a.button", { href: `#/new?like=${id}` }, "Start another like it"),
      h("pre", { tabindex: 0 }, text),
    ),
};
/** @type {Map<string, Tab>} */
const TABS = new Map(
  Object.entries({
    leaderboard,
    front,
    league,
    curves,
    parameters,
    compare,
    family,
    timeline,
    spec: specTab,
  }),
);

/** @param {Route} route */
export async function load(route) {
  const [id, tab = "leaderboard"] = route.captures;
  const view = TABS.get(tab);
  if (!view) throw new ApiError({ status: 404, detail: "There is no such page" });
  if (view.hasCharts) loadPlotly(); // It loads while the data does.
  /** @type {Experiment} */
  const experiment = await get(`/dashboard/experiments/${id}`);
  return { experiment, tab, view, data: await view.load(experiment, route) };
}

/**
 * @param {Awaited<ReturnType<typeof load>>} loaded
 * @param {Route} route
 */
export function render({ experiment, tab, view, data }, route) {
  const { id, name, state, reason, spec, owner } = experiment;
  const about = [id, spec.scheduler.name, `by ${owner}`, formatDate(experiment.created_at)].join(
    " · ",
  );
  const body = [
    h(
      ".title",
      { key: "title" },
      h("", h("h1", name, " ", badge(state)), h("p.muted", about)),
      !user()?.read_only && h(".actions", experimentControls(experiment, route)),
    ),
    h(
      ".remarks",
      { key: "notices" },
      route.viewState.problem && notice("error", route.viewState.problem),
      reason &&
        notice(
          state === "failed" ? "error" : "info",
          reason.includes("\n") ? h("pre", reason) : reason,
        ),
      experiment.no_winner &&
        experiment.no_winner !== reason &&
        notice("warning", `There is no winner: ${experiment.no_winner}.`),
      experiment.tags.length > 0 && h("p.muted", `Tags: ${experiment.tags.join(", ")}`),
      experiment.note && h("p", experiment.note),
      experiment.packing && h("p.muted", `Packing: ${experiment.packing}`),
      experiment.early_rungs && h("p.muted", describeRungs(experiment.early_rungs)),
      experiment.warnings.map((warning) => notice("warning", warning)),
    ),
    tiles(experiment),
    tabs(experiment, tab, route),
    view.render(data, experiment, route),
  ];
  return { title: `${name}: ${tab}`, body };
}

/** @param {EarlyRungs} rungs */
function describeRungs({ correlations, trust, eta }) {
  const pairs = correlations.map(
    ({ step, next_step, correlation, trials }) =>
      `${correlation.toFixed(2)} from step ${step} to ${next_step} (${trials} trials)`,
  );
  const verdict = `trust ${trust.toFixed(2)}, and 1 trial in ${eta} goes on`;
  return `Rank correlation of early rungs: ${pairs.join(", ")}; ${verdict}`;
}

/** @param {Standing} leader */
const describeLeader = ({ trial_id, step, repeats }) => [
  repeats ? `of ${pluralize(repeats.length, "trial")}, led by ` : "trial ",
  trialLink(trial_id),
  ` at step ${formatCount(step)}`,
];

/** @param {Experiment} experiment */
function tiles(experiment) {
  const { best, estimate, spec, counts, trials, steps, seconds, usage } = experiment;
  /**
   * @param {number | undefined} limit
   * @param {(limit: number) => string} [format]
   */
  const outOf = (limit, format = formatCount) => limit && h("span.muted", ` / ${format(limit)}`);
  const states = Object.entries(counts).filter(([, number]) => number);
  return h(
    ".tiles",
    { key: "tiles" },
    tile(
      `The leader's ${best?.repeats ? "mean " : ""}${spec.metric}`,
      formatValue(best?.value),
      best ? describeLeader(best) : experiment.no_winner ? "no winner" : "no result",
    ),
    estimate &&
      tile(
        "Its estimate",
        `${formatValue(estimate.value)} ± ${formatValue(estimate.error, 2)}`,
        "under seeds that did not choose it",
      ),
    tile(
      "Trials",
      [formatCount(trials), outOf(spec.limits.trials)],
      states.map(([name, number]) => `${formatCount(number)} ${name}`).join(", "),
    ),
    tile(
      "Steps",
      [formatCount(steps), outOf(spec.limits.steps)],
      spec.max_steps < OPEN_ENDED
        ? `${formatCount(spec.max_steps)} to train one trial fully`
        : "a trial ends when its code does",
    ),
    tile(
      "Cost",
      [formatValue(usage.cost, 3), outOf(spec.limits.cost, formatValue)],
      formatUsage(usage),
    ),
    isLive(experiment)
      ? tile("Time left", timeLeft(experiment), [
          meter("Progress", experiment.progress),
          `${formatDuration(seconds)} so far`,
        ])
      : tile(
          "Time",
          [formatDuration(seconds), outOf(spec.limits.time, formatDuration)],
          "not counting pauses",
        ),
  );
}

/**
 * Make the links to the tabs. They keep the filter, the order and the ticked trials.
 * @param {Experiment} experiment
 * @param {string} open
 * @param {Route} route
 */
function tabs({ id, spec }, open, { query }) {
  const kept = new URLSearchParams(
    [...query].filter(([key]) => ["filter", "trials", "sort"].includes(key)),
  );
  const links = [...TABS.keys()]
    .filter((tab) => tab !== "family" || spec.scheduler.population)
    .filter((tab) => tab !== "league" || spec.scheduler.name === "league")
    .filter((tab) => tab !== "front" || Object.keys(spec.objectives ?? {}).length > 1)
    .map((tab) =>
      h(
        "a",
        {
          href: `#/experiments/${id}/${tab}${kept.size ? `?${kept}` : ""}`,
          "aria-current": tab === open && "page",
        },
        tab[0].toUpperCase() + tab.slice(1),
      ),
    );
  return h("nav.tabs", { "aria-label": "Views" }, links);
}
