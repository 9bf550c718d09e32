// Chosen trials, side by side.

import { chart, themeColours } from "../charts.js";
import { h } from "../dom.js";
import { duration, own, show } from "../format.js";
import { badge, card, empty, scroller, trialLink } from "../parts.js";
import { chosen, loadBoard, versionOf } from "../trials.js";
import { axesOf, line, loadCurves } from "./curves.js";

const MOST_TRIALS = 8;
export const MOST_CHARTS = 6;

/** @param {object} experiment @param {import("../app.js").Place} place */
export async function load(experiment, place) {
  const board = await loadBoard(experiment);
  const wanted = chosen(place).flatMap((n) => board.rows.find((row) => row.number === n) ?? []);
  const rows = wanted.length ? wanted.slice(0, MOST_TRIALS) : board.rows.slice(0, 3);
  const numbers = rows.map((row) => row.number);
  const curves = await Promise.all(
    board.metrics
      .slice(0, MOST_CHARTS)
      .map((m) => loadCurves(experiment.id, versionOf(experiment), numbers, m)),
  );
  return { board, rows, curves };
}

/** @param {object} data @param {object} experiment @param {import("../app.js").Place} place */
export function render({ board, rows, curves }, { id }, place) {
  if (!rows.length) return card("Side by side", null, empty("No trials yet"));
  const entry = (name, of, text = show) => {
    const differs = new Set(rows.map((row) => show(of(row), 17))).size > 1;
    const cells = rows.map((row) => h("td.clipped", text(of(row))));
    return h(differs ? "tr" : "tr.muted", h("th", { scope: "row" }, name), cells);
  };
  const group = (title, entries) =>
    h("tbody", h("tr.group", h("th", { colspan: rows.length + 1 }, title)), entries);
  const inside = (part) =>
    [...new Set(rows.flatMap((row) => Object.keys(row[part])))].map((name) =>
      entry(name, (row) => own(row[part], name)),
    );
  const { series } = themeColours();
  const head = rows.map((row, at) =>
    h(
      "th",
      { scope: "col" },
      h("span.swatch", { style: `background: ${series[at]}` }),
      trialLink(row.id),
    ),
  );
  const asked = chosen(place).length;
  const hint = asked
    ? asked > MOST_TRIALS && `The first ${MOST_TRIALS}.`
    : "The best three. Tick others on the leaderboard.";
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
          entry("state", (row) => row.state, badge),
          entry("step", (row) => row.step),
          entry("time", (row) => row.seconds, duration),
          entry("origin", (row) => row.origin),
        ),
        group("Parameters", inside("params")),
        group("Last metrics", inside("metrics")),
      ),
    ),
    metricCharts(
      id,
      board.metrics,
      curves,
      rows.map((row) => row.number),
    ),
  ];
}

/**
 * A chart for each metric.
 * @param {string} id
 * @param {string[]} metrics
 * @param {object[][]} curves
 * @param {number[]} numbers
 */
export const metricCharts = (id, metrics, curves, numbers) =>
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
        ),
    ),
  );
