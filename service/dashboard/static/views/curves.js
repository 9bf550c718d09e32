// Learning curves, with the rungs and their cutoffs.

import { getCached, latestOf } from "../api.js";
import {
  axis,
  chart,
  escapeLabel,
  extent,
  isPlotlyLoaded,
  readTheme,
  scaleFor,
} from "../charts.js";
import { h } from "../dom.js";
import { filtered } from "../filter.js";
import { formatCount, formatValue } from "../format.js";
import { card, empty, footnote, picker, table } from "../parts.js";
import { preview } from "../svg.js";
import {
  MANY_TRIALS,
  hasMeans,
  loadTrialTable,
  sample,
  selectedTrials,
  versionOf,
  withFilter,
} from "../trials.js";
import { last, required } from "../values.js";

/** @import { Curve, Experiment, Figure, Layout, MakeFigure, Route } from "../../types.js" */
/** @import { RungCutoff, Theme, Value } from "../../types.js" */

const MAX_TRIALS = 200;
const MAX_RUNGS = 300;
const RANGES = ["leaders", "all"];

/**
 * @param {string} id
 * @param {string} version
 * @param {number[]} numbers
 * @param {string} metric
 * @returns {Promise<Curve[]>}
 */
export async function loadCurves(id, version, numbers, metric) {
  const query = new URLSearchParams([
    ["metric", metric],
    ...numbers.map((n) => ["trial", String(n)]),
  ]);
  return numbers.length ? getCached(`/dashboard/experiments/${id}/curves?${query}`, version) : [];
}

/**
 * @param {string} id
 * @param {Curve} curve
 * @param {string} colour
 * @param {number} width
 */
export const line = (id, { number, steps, values }, colour, width) => ({
  name: `#${number}`,
  x: steps,
  y: values.map(finite),
  text: steps.map((step, at) => `#${number} at step ${step}: ${formatValue(values[at])}`),
  customdata: steps.map(() => `${id}-${number}`),
  hoverinfo: "text",
  mode: steps.length > 40 ? "lines" : "lines+markers",
  line: { color: colour, width },
  marker: { size: width + 2.5 },
});

/**
 * Say what the lines of these curves leave out.
 * @param {Curve[]} curves
 */
export const curveNotes = (curves) => [
  curves.some(({ steps, total }) => steps.length < total) && "Long curves are thinned evenly.",
  curves.some(({ values }) => values.map(finite).includes(null)) &&
    "A value that is not finite is a gap.",
];

/** @param {Value} value */
const finite = (value) => (typeof value === "number" ? value : null);

/**
 * @param {Curve[]} curves
 * @param {string} metric
 * @param {string} [type]
 */
export const axesOf = (curves, metric, type) => ({
  xaxis: axis("step", {
    tickformat: ",d",
    ...(curves.every((c) => last(c.steps) < 10) && { dtick: 1 }),
  }),
  yaxis: axis(metric, { type: type ?? scaleFor(curves.flatMap(({ values }) => values)) }),
});

/**
 * @param {Experiment} experiment
 * @param {Route} route
 */
export async function load(experiment, route) {
  const { id, spec } = experiment;
  const [version, trialTable] = [versionOf(experiment), await loadTrialTable(experiment)];
  const metric =
    trialTable.metrics.find((name) => name === route.query.get("metric")) ?? spec.metric;
  const rows = sample(filtered(trialTable, route.query.get("filter") ?? "").rows, MAX_TRIALS);
  const ticked = selectedTrials(route).slice(0, 8);
  const leaders = ticked.length
    ? ticked
    : rows
        .filter((r) => r.rank)
        .slice(0, 5)
        .map((r) => r.number);
  const numbers = [...new Set([...leaders, ...rows.map((row) => row.number)])];
  const curves = await loadCurves(id, version, numbers, metric);
  const highlighted = curves.filter(({ number }) => leaders.includes(number)).length;
  const lacking = leaders.filter((number) => !curves.some((curve) => curve.number === number));
  return {
    trialTable,
    metric,
    curves,
    highlighted,
    lacking,
    cutoffs: await loadCuts(experiment, route),
  };
}

/**
 * Fetch the cuts. Those of a large search take long, so it is drawn with the last known ones.
 * @param {Experiment} experiment
 * @param {Route} route
 * @returns {Promise<RungCutoff[]>}
 */
async function loadCuts(experiment, route) {
  /** @returns {Promise<RungCutoff[]>} */
  const read = () =>
    getCached(`/dashboard/experiments/${experiment.id}/cuts`, versionOf(experiment));
  return experiment.trials < MANY_TRIALS ? read() : (latestOf(route, read) ?? []);
}

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render(data, experiment, route) {
  const { trialTable, metric, curves, highlighted, lacking, cutoffs } = data;
  const isOfMeans = (experiment.spec.repeats ?? 1) > 1;
  const { rows, box } = withFilter(route, trialTable);
  const scale = ["linear", "log"].find((name) => name === route.query.get("scale"));
  const axes = axesOf(curves, metric, scale);
  const scaleName = required(axes.yaxis.type);
  const range =
    RANGES.find((name) => name === route.query.get("range")) ??
    RANGES[experiment.spec.scheduler.population ? 1 : 0];
  const marked = metric === experiment.spec.metric ? cutoffs : [];
  if (range === "leaders" && highlighted)
    Object.assign(axes.yaxis, leadersRange(curves, highlighted, marked, scaleName));
  /** @type {MakeFigure} */
  const figure = (theme) =>
    curvesFigure(curves, highlighted, cutoffs, { ...axes, meta: range }, metric, experiment, theme);
  const head = [
    ...(cutoffs[0]?.bracket ? ["Bracket"] : []),
    "Step",
    isOfMeans ? "Configurations" : "Trials",
    "Within the cut",
    isOfMeans ? "The cut, of means" : "The cut",
  ];
  const rungs = cutoffs
    .slice(-MAX_RUNGS)
    .map(({ bracket, step, value, kept, of }, at) => [
      at,
      ...(bracket ? [bracket] : []),
      formatCount(step),
      formatCount(of),
      formatCount(kept),
      formatValue(value),
    ]);
  const notes = [
    rows.length > MAX_TRIALS &&
      `These are the best ${MAX_TRIALS / 2} trials, and an even sample of the rest.`,
    hasMeans(experiment.spec) && "Each curve is one trial's, and the ranks go by means.",
    lacking.length > 0 && `There is no curve of ${lacking.map((n) => `#${n}`).join(", ")}.`,
    ...curveNotes(curves),
  ];
  return [
    card(
      "Learning curves",
      [
        picker("Metric", trialTable.metrics, metric, (name) => route.setQuery({ metric: name })),
        picker("Scale", ["linear", "log"], scaleName, (name) => route.setQuery({ scale: name })),
        picker("Range", RANGES, range, (name) => route.setQuery({ range: name })),
        box,
      ],
      curves.length
        ? h(
            ".layers",
            !isPlotlyLoaded() &&
              preview(
                linesOf(experiment.id, curves, highlighted, readTheme()).reverse(),
                axes.yaxis,
              ),
            chart("Learning curves", 460, figure),
          )
        : empty("No curves to show"),
      footnote(notes.filter(Boolean).join(" ")),
    ),
    cutoffs.length > 0 &&
      card(
        "Rungs",
        `A ${isOfMeans ? "configuration is promoted if its mean" : "trial is promoted if its"} ` +
          `${experiment.spec.metric} is within the cut.`,
        table("Rungs", head, rungs),
        footnote(
          cutoffs.length > MAX_RUNGS && `These are the last ${MAX_RUNGS} of ${cutoffs.length}.`,
        ),
      ),
  ];
}

/**
 * Fit the axis to the highlighted curves and the cutoffs, since poor trials would flatten them.
 * @param {Curve[]} curves
 * @param {number} highlighted
 * @param {RungCutoff[]} cutoffs
 * @param {string} scale
 */
function leadersRange(curves, highlighted, cutoffs, scale) {
  const [warp, unwarp] = scale === "log" ? [Math.log, Math.exp] : [Number, Number];
  /** @param {Curve[]} some */
  const span = (some) => {
    const values = [...some.flatMap(({ values }) => values), ...cutoffs.map(({ value }) => value)];
    return extent(values.map((value) => warp(Number(value))).filter(Number.isFinite));
  };
  const [[low, high], [lowest, highest]] = [span(curves.slice(0, highlighted)), span(curves)];
  const margin = (high - low) * 0.6;
  // Unlike a range, these bounds leave the user's zoom alone as they change.
  const bounds = {
    clipmin: unwarp(Math.max(low - margin, lowest - margin / 10)),
    clipmax: unwarp(Math.min(high + margin, highest + margin / 10)),
  };
  return margin > 0 ? { autorangeoptions: bounds } : {};
}

/**
 * Make the first curves' lines in colour, and the others' in grey.
 * @param {string} id
 * @param {Curve[]} curves
 * @param {number} highlighted
 * @param {Theme} theme
 */
const linesOf = (id, curves, highlighted, { series, faint }) =>
  curves.map((c, at) => (at < highlighted ? line(id, c, series[at], 2.2) : line(id, c, faint, 1)));

/**
 * Draw the curves and the cuts. The grey curves are one trace, which is faster.
 * @param {Curve[]} curves
 * @param {number} highlighted
 * @param {RungCutoff[]} cutoffs
 * @param {Layout} axes
 * @param {string} metric
 * @param {Experiment} experiment
 * @param {Theme} theme
 * @returns {Figure}
 */
function curvesFigure(curves, highlighted, cutoffs, axes, metric, { id, spec }, theme) {
  const lines = linesOf(id, curves, highlighted, theme);
  const [leaders, rest] = [lines.slice(0, highlighted), lines.slice(highlighted)];
  /** @param {"x" | "y" | "text" | "customdata"} key */
  const joined = (key) => rest.flatMap((trace) => [...trace[key], null]);
  const grey = {
    ...rest[0],
    x: joined("x"),
    y: joined("y"),
    text: joined("text"),
    customdata: joined("customdata"),
    name: "others",
    mode: joined("x").length > 3000 ? "lines" : "lines+markers",
    opacity: 0.7,
  };
  const marks = {
    name: "cut",
    x: cutoffs.map(({ step }) => step),
    y: cutoffs.map(({ value }) => value),
    text: cutoffs.map(
      (c) =>
        `${c.kept} of ${c.of} are promoted; ` +
        `the cut is ${(spec.repeats ?? 1) > 1 ? "a mean " : ""}${escapeLabel(metric)} ${formatValue(c.value)}`,
    ),
    hoverinfo: "text",
    mode: "markers",
    marker: { symbol: "line-ew", size: 22, line: { color: theme.bad, width: 3 } },
  };
  const shapes = [...new Set(marks.x)].map((step) => ({
    ...{ type: "line", layer: "below", x0: step, x1: step, yref: "paper", y0: 0, y1: 1 },
    line: { color: theme.muted, width: 1, dash: "dot" },
  }));
  return {
    data: [
      ...(rest.length ? [{ ...grey, legendrank: 2000 }] : []),
      ...leaders.map((trace, at) => ({ ...trace, legendrank: at })).reverse(),
      ...(cutoffs.length && metric === spec.metric ? [{ ...marks, legendrank: 3000 }] : []),
    ],
    layout: {
      ...axes,
      xaxis: { ...axes.xaxis, showgrid: !shapes.length },
      shapes,
      showlegend: true,
    },
  };
}
