// The selected trials, side by side.

import { chart, readTheme } from "../charts.js";
import { h } from "../dom.js";
import { formatDuration, formatValue } from "../format.js";
import { badge, card, empty, footnote, notice, scroller, trialLink } from "../parts.js";
import { hasMeans, loadTrialTable, selectedTrials, versionOf } from "../trials.js";
import { getOwn } from "../values.js";
import { axesOf, curveNotes, line, loadCurves } from "./curves.js";

/** @import { Child, Curve, Experiment, Route, Row } from "../../types.js" */

const MAX_TRIALS = 8;
export const MAX_CHARTS = 24;
export const hasCharts = true;

/**
 * @param {Experiment} experiment
 * @param {Route} route
 */
export async function load(experiment, route) {
  const trialTable = await loadTrialTable(experiment);
  const wanted = selectedTrials(route).flatMap(
    (n) => trialTable.rows.find((row) => row.number === n) ?? [],
  );
  // Of a configuration's repeats, the first stands for it.
  const leaders = trialTable.rows.filter(
    (row, at, all) => row.rank && row.rank !== all[at - 1]?.rank,
  );
  const rows = selectedTrials(route).length ? wanted.slice(0, MAX_TRIALS) : leaders.slice(0, 3);
  const numbers = rows.map((row) => row.number);
  const curves = await Promise.all(
    trialTable.metrics
      .slice(0, MAX_CHARTS)
      .map((m) => loadCurves(experiment.id, versionOf(experiment), numbers, m)),
  );
  return { trialTable, rows, curves };
}

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render({ trialTable, rows, curves }, { id, spec }, route) {
  const asked = selectedTrials(route);
  const unknown = asked.filter((number) => !trialTable.rows.some((row) => row.number === number));
  const missing = unknown.length > 0 && `There is no trial ${unknown.join(", ")}. `;
  if (!rows.length) {
    const headline = asked.length ? "No such trials" : "No trial is ranked";
    return card("Side by side", null, empty(headline, missing, "Tick some on the leaderboard."));
  }
  /**
   * @param {string} name
   * @param {(row: Row) => unknown} of
   * @param {(row: Row) => Child} [text]
   */
  const entry = (name, of, text = (row) => formatValue(of(row))) => {
    const differs = new Set(rows.map((row) => formatValue(of(row), 17))).size > 1;
    const cells = rows.map((row) => h("td.wraps", text(row)));
    return h(differs ? "tr" : "tr.muted", h("th", { scope: "row" }, name), cells);
  };
  /**
   * @param {string} title
   * @param {Child} entries
   */
  const group = (title, entries) =>
    h("tbody", h("tr.group", h("th", { colspan: rows.length + 1 }, title)), entries);
  /** @param {"params" | "metrics"} part */
  const inside = (part) =>
    [...new Set(rows.flatMap((row) => Object.keys(row[part])))].map((name) =>
      entry(
        name,
        (row) => getOwn(row[part], name),
        (row) => formatValue(getOwn(row[part], name), part === "params" ? 8 : 5),
      ),
    );
  const { series } = readTheme();
  const head = rows.map((row, at) =>
    h(
      "th",
      { scope: "col" },
      h("span.swatch", { style: `background: ${series[at]}` }),
      trialLink(row.id),
    ),
  );
  const best = hasMeans(spec)
    ? "The best trial of each leading configuration"
    : "The leading trials";
  const hint = asked.length
    ? [
        missing,
        asked.length - unknown.length > MAX_TRIALS && `Only the first ${MAX_TRIALS} are shown.`,
      ]
    : `${best}. Tick others on the leaderboard.`;
  return [
    card(
      "Side by side",
      hint,
      scroller(
        "Side by side",
        h("thead", h("tr", h("td"), head)),
        h(
          "tbody",
          entry("rank", (row) => row.rank ?? undefined),
          hasMeans(spec) && entry(`mean ${spec.metric}`, (row) => row.mean ?? undefined),
          rows.some((row) => row.breach) &&
            entry("infeasible, as", (row) => row.breach ?? undefined),
          entry(
            "state",
            (row) => row.state,
            (row) => badge(row.state),
          ),
          entry("step", (row) => row.step),
          entry(
            "time",
            (row) => row.seconds,
            (row) => formatDuration(row.seconds),
          ),
          entry("origin", (row) => row.origin),
        ),
        group("Parameters", inside("params")),
        group("Each trial's last metrics", inside("metrics")),
      ),
    ),
    metricCharts(
      id,
      trialTable.metrics,
      curves,
      rows.map((row) => row.number),
    ),
  ];
}

/**
 * Make a chart for each metric. A trial's colour follows its position in `numbers`.
 * @param {string} id
 * @param {string[]} metrics
 * @param {Curve[][]} curves
 * @param {number[]} numbers
 */
export const metricCharts = (id, metrics, curves, numbers) => [
  h(
    ".halves",
    { key: "charts" },
    curves.map(
      (each, at) =>
        each.length > 0 &&
        card(
          metrics[at],
          null,
          chart(`${metrics[at]} by step`, 220, ({ series }) => ({
            data: each.map((curve) => line(id, curve, series[numbers.indexOf(curve.number)], 2)),
            layout: axesOf(each, ""),
          })),
          footnote(curveNotes(each).filter(Boolean).join(" ")),
        ),
    ),
  ),
  metrics.length > curves.length &&
    notice(
      "info",
      `Only the first ${curves.length} of ${metrics.length} metrics are charted here.`,
    ),
];
