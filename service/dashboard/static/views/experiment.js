// One experiment: its heading, its controls, and the tab that is open.

import { ApiError, get, getText, request, user } from "../api.js";
import { h } from "../dom.js";
import {
  OPEN_ENDED,
  formatCount,
  formatDate,
  formatDuration,
  formatUsage,
  formatValue,
} from "../format.js";
import {
  badge,
  card,
  isLive,
  meter,
  notice,
  openDialog,
  tile,
  timeLeft,
  trialLink,
} from "../parts.js";
import { toFailure } from "../values.js";
import * as compare from "./compare.js";
import * as curves from "./curves.js";
import * as family from "./family.js";
import * as front from "./front.js";
import * as leaderboard from "./leaderboard.js";
import * as league from "./league.js";
import * as parameters from "./parameters.js";
import * as timeline from "./timeline.js";

/** @import { EarlyRungs, Experiment, Route, Tab } from "../../types.js" */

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
const LIMITS = {
  trials: "Trials",
  steps: "Steps",
  time: "Time, in seconds or as in 2h",
  cost: "Cost",
  concurrent: "Trials at once",
};

/** @param {Route} route */
export async function load(route) {
  const [id, tab = "leaderboard"] = route.captures;
  const view = TABS.get(tab);
  if (!view) throw new ApiError({ status: 404, detail: "There is no such page" });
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
      !user()?.read_only && h(".actions", controls(experiment, route)),
    ),
    h(
      "",
      { key: "notices" },
      route.viewState.problem && notice("error", route.viewState.problem),
      reason &&
        notice(
          state === "failed" ? "error" : "info",
          reason.includes("\n") ? h("pre", reason) : reason,
        ),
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
      `The leader's ${spec.metric}`,
      formatValue(best?.value),
      best
        ? ["trial ", trialLink(best.trial_id), ` at step ${formatCount(best.step)}`]
        : "no result",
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

/**
 * @param {Experiment} experiment
 * @param {Route} route
 */
function controls(experiment, { viewState, refresh }) {
  const { id, state } = experiment;
  /** @param {"pause" | "resume" | "cancel"} action */
  const send = async (action) => {
    await request("POST", `/experiments/${id}/${action}`);
    await refresh();
  };
  const toggle = () => {
    viewState.problem = null;
    send(state === "running" ? "pause" : "resume").catch((error) => {
      viewState.problem = toFailure(error).message;
      refresh();
    });
  };
  const warning = () =>
    h("p", "A cancelled experiment cannot be resumed or extended. Its results are kept.");
  const cancel = () =>
    openDialog("Cancel this experiment?", warning(), "Cancel it", () => send("cancel"));
  const { scheduler, limits } = experiment.spec;
  const wasLimited = limits.steps || limits.time || limits.cost;
  const hasRunOut = state === "finished" && scheduler.population && !wasLimited;
  return [
    isLive(experiment) &&
      h("button", { key: "toggle", onclick: toggle }, state === "running" ? "Pause" : "Resume"),
    state !== "cancelled" &&
      !hasRunOut &&
      h("button", { key: "extend", onclick: () => extend(experiment, refresh) }, "Extend"),
    isLive(experiment) && h("button.danger", { key: "cancel", onclick: cancel }, "Cancel"),
  ];
}

/**
 * Ask for new limits. If they do not restart an ended experiment, restore the old ones.
 * @param {Experiment} experiment
 * @param {() => Promise<void>} refresh
 */
function extend(experiment, refresh) {
  const { id, spec } = experiment;
  const offered = Object.entries(LIMITS).filter(
    ([name]) => name !== "trials" || !spec.scheduler.population,
  );
  const fields = offered.map(([name, label]) =>
    h(
      "label",
      label,
      h("input", { name, value: spec.limits[name] ?? "", placeholder: "no limit" }),
    ),
  );
  const hint = h("p.muted", "Limits are totals: they include what has been used so far.");
  let warnedOf = "";
  openDialog("Extend", [fields, hint], "Apply", async (values) => {
    const limits = Object.fromEntries(
      [...values].map(([name, text]) => [name, String(text).trim() || null]),
    );
    const low = limitsBelowUse(experiment, limits).join("; ");
    if (low && low !== warnedOf && isLive(experiment)) {
      warnedOf = low;
      throw new Error(`${low}. That ends the search. Apply again to confirm.`);
    }
    /**
     * @param {Record<string, string | number | null>} limits
     * @returns {Promise<Pick<Experiment, "state">>}
     */
    const amend = async (limits) =>
      (await request("PATCH", `/experiments/${id}`, JSON.stringify({ limits }))).json();
    if (!isLive(await amend(limits)) && !isLive(experiment)) {
      await amend(Object.fromEntries(offered.map(([name]) => [name, spec.limits[name] ?? null])));
      throw new Error("These limits allow no more work, so the old ones stay.");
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
    [...text.matchAll(/([\d.]+)\s*([smhd])/g)].reduce(
      (sum, [, count, unit]) => sum + Number(count) * units[unit],
      0,
    );
  return Object.entries({ trials, steps, time: seconds, cost: usage.cost ?? 0 })
    .filter(([name, used]) => (amountOf(limits[name] ?? "") || used) < used)
    .map(([name, used]) => `The limit on ${name} is below the ${formatValue(used)} already used`);
}
