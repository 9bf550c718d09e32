// A population's family tree, and the schedule of parameters that trained its winner.

import { getAll, getCached } from "../api.js";
import { axis, chart, escapeLabel, extent, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { abbreviate, formatValue } from "../format.js";
import { card, empty, footnote, table, trialLink } from "../parts.js";
import { distributionOf, loadTrialTable, versionOf } from "../trials.js";
import { getOwn, required } from "../values.js";

/** @import { Ancestor, Experiment, Figure, MakeFigure, Row, Spec, Theme } from "../../types.js" */

/** @typedef {Map<number | null, number>} Lanes The lane of each trial, by its number. */

export const hasCharts = true;

/** @param {Experiment} experiment */
export const load = (experiment) =>
  Promise.all([
    loadTrialTable(experiment),
    experiment.best
      ? /** @type {Promise<Ancestor[]>} */ (
          getCached(`/trials/${experiment.best.trial_id}/lineage`, versionOf(experiment), getAll)
        )
      : [],
  ]);

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Experiment} experiment
 */
export function render([trialTable, ancestry], { spec }) {
  if (!spec.scheduler.population)
    return card("Family tree", null, empty("Only PBT and PB2 make clones"));
  if (!trialTable.rows.some((row) => row.step))
    return card("Family tree", null, empty("No results yet"));
  const lanes = lanesOf(trialTable.rows);
  const height = Math.min(Math.max(26 * new Set(lanes.values()).size + 70, 220), 700);
  const { mutate = [] } = spec.scheduler;
  const periods = ancestry.filter((each) => each.end_step > each.start_step);
  const rows = periods.map(({ trial_id, start_step, end_step, params, value }) => [
    ...[
      trial_id,
      `${start_step + 1}–${end_step}`,
      trialLink(trial_id),
      formatValue(value ?? undefined),
    ],
    ...mutate.map((name) => formatValue(getOwn(params, name))),
  ]);
  return [
    card(
      "Family tree",
      [
        "A clone branches off its parent. ",
        ancestry.length > 0 && "The winner's line is coloured. ",
        trialTable.rows.some((row) => row.breach) && "A cross is an infeasible trial.",
      ],
      chart("The family tree", height, (theme) => tree(trialTable.rows, lanes, ancestry, theme)),
    ),
    h(
      ".halves",
      { key: "schedules" },
      ancestry.length > 0 && mutate.map((name) => schedule(name, periods, spec)),
    ),
    ancestry.length > 0 &&
      card(
        "The winner's schedule",
        null,
        table("The winner's schedule", ["Steps", "Trial", spec.metric, ...mutate], rows),
      ),
  ];
}

/**
 * Give each trial a lane. A clone takes the free lane nearest to its parent's.
 * @param {Row[]} rows
 */
function lanesOf(rows) {
  /** @type {Lanes} */
  const lanes = new Map();
  /** @type {number[]} The step at which each lane becomes free. */
  const takenUntil = [];
  for (const row of rows.toSorted((a, b) => a.start - b.start || a.number - b.number)) {
    /** @param {number} lane */
    const away = (lane) => Math.abs(lane - (lanes.get(row.parent) ?? 0));
    const free = [...takenUntil.keys()].filter(
      (lane) => takenUntil[lane] <= row.start && row.parent !== null,
    );
    const lane = free.filter(away).sort((a, b) => away(a) - away(b))[0] ?? takenUntil.length;
    takenUntil[lane] = Math.max(row.step, row.start + 0.5);
    lanes.set(row.number, lane);
  }
  return lanes;
}

/**
 * @param {Row[]} rows
 * @param {Lanes} lanes
 * @param {Ancestor[]} ancestry
 * @param {Theme} theme
 * @returns {Figure}
 */
function tree(rows, lanes, ancestry, theme) {
  const [, furthest] = extent(rows.map((row) => row.step));
  /**
   * @param {Row} row
   * @param {number} end
   */
  const lead = (row, end) => row.start + Math.min(end - row.start, furthest / 40);
  /**
   * @param {Row} row
   * @param {number} end
   */
  const branch = (row, end) => {
    const lane = lanes.get(row.number);
    return [
      [row.start, lanes.get(row.parent) ?? lane],
      [lead(row, end), lane],
      [end, lane],
      [null, null],
    ];
  };
  /**
   * @param {(number | null | undefined)[][]} points
   * @param {string} color
   * @param {number} width
   */
  const lines = (points, color, width) => ({
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode: "lines",
    hoverinfo: "skip",
    line: { color, width },
  });
  const byNumber = new Map(rows.map((row) => [row.number, row]));
  const winners = ancestry.filter(({ number }) => byNumber.has(number));
  const inLine = new Set(winners.map(({ number }) => number));
  /** @param {Row} row */
  const colourOf = ({ number, state }) =>
    ["failed", "diverged"].includes(state)
      ? theme.bad
      : inLine.has(number)
        ? theme.accent
        : theme.muted;
  const ends = {
    x: rows.map((row) => row.step),
    y: rows.map((row) => lanes.get(row.number)),
    text: rows.map((row) => (rows.length <= 80 ? `#${row.number}` : "")),
    textposition: "top left",
    textfont: { size: 10 },
    hovertext: rows.map(
      (r) => `#${r.number}, ${r.state}: ${formatValue(r.value)} at step ${r.step}`,
    ),
    customdata: rows.map((row) => row.id),
    hoverinfo: "text",
    mode: "markers+text",
    cliponaxis: false,
    marker: {
      size: 7,
      color: rows.map(colourOf),
      symbol: rows.map((row) => (row.breach ? "x" : "circle")),
    },
  };
  return {
    data: [
      lines(
        rows.flatMap((row) => branch(row, row.step)),
        theme.faint,
        1.5,
      ),
      lines(
        winners.flatMap((each) => branch(required(byNumber.get(each.number)), each.end_step)),
        theme.accent,
        3.5,
      ),
      ends,
    ],
    layout: {
      xaxis: axis("step", { tickformat: ",d" }),
      yaxis: { visible: false, autorange: "reversed" },
      margin: { l: 28, r: 16, t: 24, b: 16 },
    },
  };
}

/**
 * Chart one parameter along the winner's lineage.
 * @param {string} name
 * @param {Ancestor[]} periods
 * @param {Spec} spec
 */
function schedule(name, periods, spec) {
  const entry = distributionOf(spec, name);
  const values = periods.map(({ params }) => getOwn(params, name));
  const levels = [...new Set(values.map((value) => formatValue(value)))];
  // A number that never changes reads better as a label.
  const isNumeric =
    levels.length > 1 && values.every((value) => value === undefined || typeof value === "number");
  const heights = isNumeric
    ? values.map((value) => value ?? null)
    : values.map((value) => levels.indexOf(formatValue(value)));
  const words = {
    tickvals: [...levels.keys()],
    ticktext: abbreviate(levels, 20).map((level) => escapeLabel(level)),
  };
  /** @type {MakeFigure} */
  const figure = (theme) => ({
    data: [
      {
        x: periods.flatMap((each) => [each.start_step, each.end_step]),
        y: heights.flatMap((height) => [height, height]),
        mode: "lines",
        hoverinfo: "x+y",
        line: { color: theme.accent, width: 2.5 },
      },
    ],
    layout: {
      xaxis: axis("step", { tickformat: ",d" }),
      yaxis: isNumeric ? { type: entry?.log ? scaleFor(values) : "linear" } : words,
    },
  });
  return card(
    `The winner's ${name}`,
    null,
    chart(`The winner's ${name} by step`, 190, figure),
    footnote(isNumeric && values.includes(undefined) && "It is not used where the line has a gap."),
  );
}
