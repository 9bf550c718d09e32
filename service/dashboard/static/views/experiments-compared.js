// Several experiments, by the best value that each had found for its time and for its cost.

import { get, getCached } from "../api.js";
import { axis, chart, escapeLabel, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { formatCount, formatDuration, formatValue, timeUnit } from "../format.js";
import { badge, card, empty, footnote, notice, table } from "../parts.js";
import { hasMeans, versionOf } from "../trials.js";
import { last, toFailure } from "../values.js";

/** @import { Experiment, Route } from "../../types.js" */

/** @typedef {{experiment: Experiment, points: [seconds: number, cost: number, score: number][]}} Entry */

const MAX_EXPERIMENTS = 8;

/** @param {Route} route */
export const tickedExperiments = ({ query }) =>
  (query.get("ids")?.split(",") ?? []).filter((id) => /^[0-9a-f]+$/.test(id));

/** @param {Route} route */
export async function load(route) {
  /**
   * @param {string} id
   * @returns {Promise<Entry | string>} The id alone stands for one that is gone.
   */
  const read = async (id) => {
    try {
      /** @type {Experiment} */
      const experiment = await get(`/dashboard/experiments/${id}`);
      const path = `/dashboard/experiments/${id}/spending`;
      return { experiment, points: await getCached(path, versionOf(experiment)) };
    } catch (error) {
      if (toFailure(error).status === 404) return id;
      throw error;
    }
  };
  return Promise.all(tickedExperiments(route).slice(0, MAX_EXPERIMENTS).map(read));
}

/**
 * @param {Awaited<ReturnType<typeof load>>} found
 * @param {Route} route
 */
export function render(found, route) {
  const entries = found.filter((each) => typeof each !== "string");
  const missing = found.filter((each) => typeof each === "string");
  const goals = Map.groupBy(entries, ({ experiment: { spec } }) => `${spec.mode} ${spec.metric}`);
  const rows = entries.map(({ experiment: { id, name, state, best, spec, ...used } }) => [
    ...[id, [h("a.name", { href: `#/experiments/${id}` }, name), h("small", id)], badge(state)],
    `${formatValue(best?.value)} ${best?.repeats ? "mean " : ""}${spec.metric}`,
    ...[formatCount(used.trials), formatDuration(used.seconds), formatValue(used.usage.cost, 3)],
  ]);
  const head = ["Name", "State", "Leader", "Trials", "Time", "Cost"];
  const body = [
    h(".title", h("h1", "Experiments compared")),
    missing.map((id) => notice("warning", `There is no experiment ${id}.`)),
    tickedExperiments(route).length > MAX_EXPERIMENTS &&
      notice("info", `Only the first ${MAX_EXPERIMENTS} are shown.`),
    goals.size > 1 && notice("info", "They have different goals, so each goal has its own charts."),
    card(
      "Experiments",
      null,
      rows.length ? table("Experiments", head, rows) : empty("None", "Tick some in the list."),
    ),
    [...goals].map(([key, group]) => h(".halves", { key }, charts(group, entries))),
  ];
  return { title: "Experiments compared", body };
}

/**
 * Chart the experiments of one goal. Each keeps the colour of its place among `all`.
 * @param {Entry[]} group
 * @param {Entry[]} all
 */
function charts(group, all) {
  const { metric, mode } = group[0].experiment.spec;
  const { drawn = [], blank = [] } = Object.groupBy(group, (e) =>
    e.points.length ? "drawn" : "blank",
  );
  const [unit, unitName] = timeUnit(Math.max(0, ...drawn.map(({ points }) => last(points)[0])));
  /** @param {Entry} entry */
  const valuesOf = ({ points }) => points.map(([, , score]) => (mode === "min" ? score : -score));
  const notes = [
    "Each line is the best value at the end of any job so far.",
    drawn.some(({ experiment }) => hasMeans(experiment.spec)) &&
      "It is of single trials, not of means.",
    ...blank.map(({ experiment }) => `${experiment.name} has no feasible result.`),
  ];
  return ["time", "cost"].map((over, at) => {
    const title = `The ${mode === "min" ? "lowest" : "highest"} ${metric} over ${over}`;
    const drawing = chart(title, 320, ({ series }) => ({
      data: drawn.map((entry) => ({
        name: `${escapeLabel(entry.experiment.name, 24)} (${entry.experiment.id.slice(0, 4)})`,
        x: entry.points.map((point) => point[at] / (at ? 1 : unit)),
        y: valuesOf(entry),
        mode: "lines+markers",
        line: { color: series[all.indexOf(entry)], shape: "hv" },
        marker: { size: 4 },
      })),
      layout: {
        showlegend: true,
        xaxis: axis(at ? "cost" : unitName, { rangemode: "tozero" }),
        yaxis: axis(metric, { type: scaleFor(drawn.flatMap(valuesOf)) }),
      },
    }));
    const note = footnote(notes.filter(Boolean).join(" "));
    return card(title, null, drawn.length ? drawing : empty("No results to show"), note);
  });
}
