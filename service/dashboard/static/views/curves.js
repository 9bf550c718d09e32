// Learning curves, with the rungs and their cuts.

import { getOnce } from "../api.js";
import { axis, chart, extent, plain, scaleFor } from "../charts.js";
import { count, show } from "../format.js";
import { card, empty, picker, table } from "../parts.js";
import { chosen, filtered, loadBoard, sample, versionOf, withFilter } from "../trials.js";

/** @typedef {{number: number, steps: number[], values: (number | string)[]}} Curve */

const MOST = 200;
const RANGES = ["leaders", "all"];

/**
 * @param {string} id
 * @param {string} version
 * @param {number[]} numbers
 * @param {string} metric
 * @returns {Promise<Curve[]>}
 */
export async function loadCurves(id, version, numbers, metric) {
  const query = new URLSearchParams([["metric", metric], ...numbers.map((n) => ["trial", n])]);
  return numbers.length ? getOnce(`/dashboard/experiments/${id}/curves?${query}`, version) : [];
}

/** @param {string} id @param {Curve} curve @param {string} colour @param {number} width */
export const line = (id, { number, steps, values }, colour, width) => ({
  name: `#${number}`,
  x: steps,
  y: values.map(finite),
  text: steps.map((step, at) => `#${number} at step ${step}: ${show(values[at])}`),
  customdata: steps.map(() => `${id}-${number}`),
  hoverinfo: "text",
  mode: steps.length > 40 ? "lines" : "lines+markers",
  line: { color: colour, width },
  marker: { size: width + 2.5 },
});

/** @param {number | string} value */
const finite = (value) => (typeof value === "number" ? value : null);

/** @param {Curve[]} curves @param {string} metric @param {string} [type] */
export const axesOf = (curves, metric, type) => ({
  xaxis: axis("step", {
    tickformat: ",d",
    ...(curves.every((c) => c.steps.at(-1) < 10) && { dtick: 1 }),
  }),
  yaxis: axis(metric, { type: type ?? scaleFor(curves.flatMap(({ values }) => values)) }),
});

/** @param {object} experiment @param {import("../app.js").Place} place */
export async function load(experiment, place) {
  const { id, spec } = experiment;
  const [version, board] = [versionOf(experiment), await loadBoard(experiment)];
  const metric = board.metrics.find((name) => name === place.query.get("metric")) ?? spec.metric;
  const rows = sample(filtered(board, place.query.get("filter") ?? "").rows, MOST);
  const numbers = [...new Set([...chosen(place).slice(0, 8), ...rows.map((row) => row.number)])];
  const [curves, cuts] = await Promise.all([
    loadCurves(id, version, numbers, metric),
    getOnce(`/dashboard/experiments/${id}/cuts`, version),
  ]);
  return { board, metric, curves, cuts };
}

/** @param {object} data @param {object} experiment @param {import("../app.js").Place} place */
export function render({ board, metric, curves, cuts }, experiment, place) {
  const { rows, box } = withFilter(place, board);
  const scale = ["linear", "log"].find((name) => name === place.query.get("scale"));
  const axes = axesOf(curves, metric, scale);
  const lit = Math.min(chosen(place).length || 5, 8);
  const range =
    RANGES.find((name) => name === place.query.get("range")) ??
    RANGES[experiment.spec.scheduler.population ? 1 : 0];
  const marked = metric === experiment.spec.metric ? cuts : [];
  if (range === "leaders") Object.assign(axes.yaxis, closeUp(curves, lit, marked, axes.yaxis.type));
  const figure = (colours) => drawing(curves, lit, cuts, axes, metric, experiment, colours);
  const head = [
    ...(cuts[0]?.bracket ? ["Bracket"] : []),
    "Step",
    "Arrived",
    "Within the cut",
    "The cut",
  ];
  const rungs = cuts
    .slice(-30)
    .map(({ bracket, step, value, kept, of }, at) => [
      at,
      ...(bracket ? [bracket] : []),
      count(step),
      count(of),
      count(kept),
      show(value),
    ]);
  return [
    card(
      "Learning curves",
      [
        picker("Metric", board.metrics, metric, (name) => place.change({ metric: name })),
        picker("Scale", ["linear", "log"], axes.yaxis.type, (name) =>
          place.change({ scale: name }),
        ),
        picker("Range", RANGES, range, (name) => place.change({ range: name })),
        box,
      ],
      curves.length ? chart("Learning curves", 460, figure) : empty("No curves to show"),
      rows.length > MOST &&
        `These are the best ${MOST / 2} trials, and an even sample of the rest.`,
    ),
    cuts.length > 0 &&
      card(
        "Rungs",
        `A trial goes on if its ${experiment.spec.metric} is within the cut.`,
        table("Rungs", head, rungs),
      ),
  ];
}

/**
 * A range around the first `lit` curves and the cuts, since hopeless trials would flatten them.
 * @param {Curve[]} curves @param {number} lit @param {{value: number}[]} cuts @param {string} scale
 */
function closeUp(curves, lit, cuts, scale) {
  const [warp, unwarp] = scale === "log" ? [Math.log, Math.exp] : [Number, Number];
  const span = (some) => {
    const values = [...some.flatMap(({ values }) => values), ...cuts.map(({ value }) => value)];
    return extent(values.map((value) => warp(value)).filter(Number.isFinite));
  };
  const [[low, high], [lowest, highest]] = [span(curves.slice(0, lit)), span(curves)];
  const room = (high - low) * 0.6;
  // Unlike a range, these bounds leave the user's zoom alone as they change.
  const bounds = {
    clipmin: unwarp(Math.max(low - room, lowest - room / 10)),
    clipmax: unwarp(Math.min(high + room, highest + room / 10)),
  };
  return room > 0 ? { autorangeoptions: bounds } : {};
}

/** The first `lit` curves have colours, and the rest share one grey trace, which draws faster. */
function drawing(curves, lit, cuts, axes, metric, { id, spec }, colours) {
  const rest = curves.slice(lit).map((curve) => line(id, curve, colours.faint, 1));
  const joined = (key) => rest.flatMap((trace) => [...trace[key], null]);
  const grey = {
    ...rest[0],
    ...Object.fromEntries(["x", "y", "text", "customdata"].map((key) => [key, joined(key)])),
    name: "others",
    mode: joined("x").length > 3000 ? "lines" : "lines+markers",
    opacity: 0.7,
  };
  const leaders = curves.slice(0, lit).map((c, at) => line(id, c, colours.series[at], 2.2));
  const marks = {
    name: "cut",
    x: cuts.map(({ step }) => step),
    y: cuts.map(({ value }) => value),
    text: cuts.map(
      (c) => `${c.kept} of ${c.of} go on; the cut is ${plain(metric)} ${show(c.value)}`,
    ),
    hoverinfo: "text",
    mode: "markers",
    marker: { symbol: "line-ew", size: 22, line: { color: colours.bad, width: 3 } },
  };
  const shapes = [...new Set(marks.x)].map((step) => ({
    ...{ type: "line", layer: "below", x0: step, x1: step, yref: "paper", y0: 0, y1: 1 },
    line: { color: colours.muted, width: 1, dash: "dot" },
  }));
  return {
    data: [
      ...(rest.length ? [{ ...grey, legendrank: 2000 }] : []),
      ...leaders.map((trace, at) => ({ ...trace, legendrank: at })).reverse(),
      ...(cuts.length && metric === spec.metric ? [{ ...marks, legendrank: 3000 }] : []),
    ],
    layout: {
      ...axes,
      xaxis: { ...axes.xaxis, showgrid: !shapes.length },
      shapes,
      showlegend: true,
    },
  };
}
