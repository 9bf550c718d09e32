// The parameters against the result: as parallel coordinates, and one at a time.

import { axis, chart, escapeLabel, extent, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { replaceTerms } from "../filter.js";
import { abbreviate, formatValue, pluralize } from "../format.js";
import { card, empty, footnote } from "../parts.js";
import { distributionOf, loadTrialTable, sample, withFilter } from "../trials.js";
import { getOwn, isNumber, last, required } from "../values.js";
import * as importanceCard from "./importance.js";

/** @import { Brush, Column, Comparison, Experiment, Figure } from "../../types.js" */
/** @import { Importance, MakeFigure, Route, Row, Spec, Theme, TrialTable } from "../../types.js" */

/**
 * @typedef {object} Axis One of the parallel axes. Heights on it run from 0 to 1.
 * @property {string} name
 * @property {[number, string][]} ticks
 * @property {(row: Row) => number} at The height of a trial.
 * @property {(low: number, high: number) => Comparison[]} between The filter for these heights.
 */

const MAX_TRIALS = 1000;
const MAX_SCATTERS = 12;
const ABSENT = -0.1;
// The share of the ranked trials that each colour covers, counted from the best.
const BANDS = [0.04, 0.12, 0.3, 0.6];

export const hasCharts = true;

/**
 * @param {Experiment} experiment
 * @param {Route} route
 * @returns {Promise<[TrialTable, Importance | undefined]>}
 */
export const load = (experiment, route) =>
  Promise.all([loadTrialTable(experiment), importanceCard.load(experiment, route)]);

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render([trialTable, importance], experiment, route) {
  const { spec } = experiment;
  const { rows, box } = withFilter(route, trialTable);
  const ranked = trialTable.rows.filter((row) => row.rank);
  const shown = sample(
    rows.filter((row) => row.rank),
    MAX_TRIALS,
  );
  const columns = [
    ...trialTable.params,
    ...["step", (spec.repeats ?? 1) > 1 ? "mean" : "value"].map((key) =>
      required(trialTable.columns.find((c) => c.key === key)),
    ),
  ];
  /** @type {MakeFigure} */
  const figure = (theme) => {
    const axes = columns.map((column) => axisOf(column, ranked, spec));
    /** @type {Brush} */
    const brush = ({ x, y }) => {
      const at = Math.min(Math.max(Math.round((x[0] + x[1]) / 2), 0), axes.length - 1);
      const [low, high] = [Math.min(...y), Math.max(...y)];
      /** @type {Comparison[]} */
      const comparisons = high < 0 ? [["=", formatValue(undefined)]] : axes[at].between(low, high);
      const earlier = route.query.get("filter") ?? "";
      route.setQuery({ filter: replaceTerms(trialTable, earlier, columns[at], comparisons) });
    };
    return { ...coordinates(shown, axes, required(last(ranked).rank), theme), brush };
  };
  const unranked = rows.filter((row) => !row.rank).length;
  const notes = [
    shown.length > 0 && "Drag along an axis to filter.",
    rows.length - unranked > MAX_TRIALS &&
      `These are the best ${MAX_TRIALS / 2} trials, and an even sample of the rest.`,
    unranked > 0 && `Left out: ${pluralize(unranked, "trial")} with no rank.`,
  ];
  return [
    card(
      "Parallel coordinates",
      box,
      shown.length
        ? h(
            ".scroller",
            h(
              "",
              { style: `min-width: ${columns.length * 90}px` },
              chart("Parallel coordinates", 420, figure),
            ),
          )
        : empty("No results to show"),
      footnote(notes.filter(Boolean).join(" ")),
    ),
    importanceCard.render(importance, experiment, route),
    shown.length > 0 &&
      scatters(trialTable.params, importance?.shares ?? {}, shown, last(columns), experiment),
  ];
}

/**
 * Chart the result against each parameter, the most important first.
 * @param {Column[]} params
 * @param {Importance["shares"]} shares
 * @param {Row[]} rows
 * @param {Column} result
 * @param {Experiment} experiment
 */
function scatters(params, shares, rows, result, { spec }) {
  const ordered = params.toSorted(
    (a, b) => (getOwn(shares, b.name) ?? 0) - (getOwn(shares, a.name) ?? 0),
  );
  const byStep = Map.groupBy(rows, (row) => row.step >= rows[0].step || row.state === "completed");
  const label = result.key === "mean" ? `mean ${spec.metric}` : spec.metric;
  /** @param {Column} column */
  const scatter = (column) =>
    chart(`${label} against ${column.name}`, 240, (theme) => {
      const { at, ticks } = axisOf(column, rows, spec);
      const data = [false, true].map((isFurthest) => {
        const some = byStep.get(isFurthest) ?? [];
        return {
          name: isFurthest ? "trained furthest" : "trained less",
          x: some.map(at),
          y: some.map(result.of),
          text: some.map((row) => `#${row.number} at step ${row.step}`),
          customdata: some.map((row) => row.id),
          hoverinfo: "text",
          mode: "markers",
          marker: isFurthest ? { size: 7, color: theme.accent } : { size: 5, color: theme.faint },
        };
      });
      const ticktext = labelsOf(ticks, 14);
      const xaxis = axis(column.name, { tickvals: ticks.map(([height]) => height), ticktext });
      return {
        data,
        layout: { xaxis, yaxis: axis(label, { type: scaleFor(rows.map(result.of)) }) },
      };
    });
  const more =
    ordered.length > MAX_SCATTERS && ` These are ${MAX_SCATTERS} of ${ordered.length} parameters.`;
  return card(
    "Each parameter against the result",
    null,
    h(".thirds", ordered.slice(0, MAX_SCATTERS).map(scatter)),
    footnote(`Coloured trials trained furthest. Grey ones are at an earlier step.${more || ""}`),
  );
}

/**
 * @param {Axis["ticks"]} ticks
 * @param {number} maxLength
 */
const labelsOf = (ticks, maxLength) =>
  abbreviate(
    ticks.map(([, text]) => text),
    maxLength,
  ).map((text) => escapeLabel(text));

/**
 * Make a column's axis: categorical for choices and text, and otherwise linear or logarithmic.
 * @param {Column} column
 * @param {Row[]} rows
 * @param {Spec} spec
 * @returns {Axis}
 */
function axisOf({ key, name, of }, rows, spec) {
  const values = rows.map(of).filter((value) => value !== undefined);
  const entry = key.startsWith("params.") ? distributionOf(spec, name) : undefined;
  const isNumeric = values.every(isNumber);
  /** @type {Axis["ticks"]} */
  const absent = values.length < rows.length ? [[ABSENT, "absent"]] : [];
  /**
   * @param {(value: unknown) => number} position
   * @returns {Axis["at"]}
   */
  const placed = (position) => (row) => (of(row) === undefined ? ABSENT : position(of(row)));
  if (!values.length || !isNumeric || entry?.type === "choice") {
    const labels = [
      ...new Set(
        (isNumeric ? values.toSorted((a, b) => a - b) : values).map((v) => formatValue(v, 17)),
      ),
    ];
    if (!isNumeric) labels.sort();
    const heights = new Map(labels.map((label, at) => [label, (at + 0.5) / labels.length]));
    /** @param {string} label */
    const heightOf = (label) => heights.get(label) ?? ABSENT;
    const ticks = labels.filter((_, at) => at % Math.ceil(labels.length / 14) === 0);
    return {
      name,
      ticks: [...ticks.map((label) => tick(heightOf(label), label)), ...absent],
      at: placed((value) => heightOf(formatValue(value, 17))),
      between: (from, to) => {
        /** @param {string} label */
        const isInside = (label) => from <= heightOf(label) && heightOf(label) <= to;
        const inside = labels.filter(isInside);
        if (inside.length < 2) return inside.map((label) => ["=", label]);
        return labels.filter((label) => !isInside(label)).map((label) => ["!=", label]);
      },
    };
  }
  const [low, high] = extent(values);
  const isLog = low > 0 && (entry ? entry.log : scaleFor([low, high]) === "log");
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  /** @param {number} value */
  const position = (value) =>
    low === high ? 0.5 : (warp(value) - warp(low)) / (warp(high) - warp(low));
  const round = values.every(Number.isInteger) ? Math.round : Number;
  /** @param {number} height */
  const valueAt = (height) => unwarp(warp(low) + height * (warp(high) - warp(low)));
  const marks = [0, 0.25, 0.5, 0.75, 1].map((height) => round(valueAt(height)));
  /** @type {Axis["between"]} */
  const between = (from, to) => [
    [">=", formatValue(valueAt(from), 4)],
    ["<=", formatValue(valueAt(to), 4)],
  ];
  const ticks = [...new Set(marks)].map((value) => tick(position(value), formatValue(value, 3)));
  return {
    name,
    ticks: [...ticks, ...absent],
    at: placed((value) => position(Number(value))),
    between,
  };
}

/**
 * @param {number} height
 * @param {string} label
 * @returns {[number, string]}
 */
const tick = (height, label) => [height, label];

/**
 * Draw parallel coordinates as plain lines, since Plotly's own chart needs WebGL and `eval`.
 * @param {Row[]} rows
 * @param {Axis[]} axes
 * @param {number} ranks
 * @param {Theme} theme
 * @returns {Figure}
 */
function coordinates(rows, axes, ranks, theme) {
  const reaches = BANDS.map((share) => Math.ceil(share * Math.min(ranks, MAX_TRIALS / 4)));
  /** @param {Row} row */
  const bandOf = ({ rank }) => reaches.filter((reach) => reach < required(rank)).length;
  const bands = Map.groupBy(rows, bandOf);
  const data = [...bands.keys()]
    .sort()
    .reverse()
    .map((band) => {
      /** @param {(row: Row, axis: Axis, at: number) => string | number} of */
      const along = (of) =>
        required(bands.get(band)).flatMap((row) => [...axes.map((a, at) => of(row, a, at)), null]);
      return {
        name: band < 4 ? `best ${reaches[band]}` : "the rest",
        legendrank: band,
        x: along((row, axis, at) => at),
        y: along((row, axis) => axis.at(row)),
        text: along(
          (row) =>
            `#${row.number}, rank ${row.rank}: ${formatValue(row.value)} at step ${row.step}`,
        ),
        customdata: along((row) => row.id),
        hoverinfo: "text",
        mode: "lines",
        line: { color: theme.ramp[band], width: band ? 1.1 : 2 },
        opacity: (band ? 0.8 : 1) * (rows.length > 300 ? 0.55 : 1),
      };
    });
  const label = {
    showarrow: false,
    xanchor: "left",
    xshift: 3,
    bgcolor: theme.card,
    opacity: 0.9,
  };
  const annotations = axes.flatMap(({ ticks }, x) =>
    labelsOf(ticks, 16).map((text, at) => ({
      ...label,
      x,
      y: ticks[at][0],
      text,
      font: { size: 11, color: theme.text },
    })),
  );
  const xaxis = {
    tickvals: axes.map((_, at) => at),
    ticktext: abbreviate(
      axes.map(({ name }) => name),
      22,
    ).map((name) => escapeLabel(name)),
    tickfont: { color: theme.text, size: 13 },
    range: [-0.2, axes.length - 0.55],
    gridcolor: theme.muted,
  };
  return {
    data,
    layout: {
      annotations,
      xaxis,
      yaxis: { visible: false },
      showlegend: true,
      dragmode: "select",
      selectdirection: "d",
    },
  };
}
