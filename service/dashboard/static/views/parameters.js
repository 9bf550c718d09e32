// Parallel coordinates, and how much each parameter matters.

import { getOnce } from "../api.js";
import { chart, extent, plain, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { count, own, show } from "../format.js";
import { card, empty, meter, table } from "../parts.js";
import { loadBoard, refiltered, sample, versionOf, withFilter } from "../trials.js";

/**
 * @typedef {object} Axis Its heights run from 0 to 1.
 * @property {string} name
 * @property {[number, string][]} ticks
 * @property {(row: object) => number} at
 * @property {(low: number, high: number) => [string, string][]} between As a filter's comparisons.
 */

const MOST = 1000;
const ABSENT = -0.1;
// The shares of the leaders that each colour reaches, best first.
const BANDS = [0.04, 0.12, 0.3, 0.6];

/** @param {object} experiment @param {import("../app.js").Place} place */
export function load(experiment, { query }) {
  const step = Math.min(parseInt(query.get("step")), experiment.spec.max_steps);
  const search = step > 0 ? `?step=${step}` : "";
  const path = `/dashboard/experiments/${experiment.id}/importance${search}`;
  return Promise.all([loadBoard(experiment), getOnce(path, versionOf(experiment))]);
}

/**
 * @param {[import("../trials.js").Board, object]} data
 * @param {object} experiment
 * @param {import("../app.js").Place} place
 */
export function render([board, importance], { spec }, place) {
  const { rows, box } = withFilter(place, board);
  const ranked = board.rows.filter((row) => row.rank);
  const shown = sample(
    rows.filter((row) => row.rank),
    MOST,
  );
  const columns = [
    ...board.params,
    ...["step", "value"].map((key) => board.columns.find((c) => c.key === key)),
  ];
  const figure = (colours) => {
    const axes = columns.map((column) => axisOf(column, ranked, spec));
    const brush = ({ x, y }) => {
      const at = Math.min(Math.max(Math.round((x[0] + x[1]) / 2), 0), axes.length - 1);
      const [low, high] = [Math.min(...y), Math.max(...y)];
      const comparisons = high < 0 ? [["=", show(undefined)]] : axes[at].between(low, high);
      const earlier = place.query.get("filter") ?? "";
      place.change({ filter: refiltered(board, earlier, columns[at], comparisons) });
    };
    return { ...coordinates(shown, axes, ranked.at(-1).rank, colours), brush };
  };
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
      shown.length > 0 && "Drag along an axis to filter. ",
      rows.length > MOST &&
        `These are the best ${MOST / 2} trials, and an even sample of the rest.`,
    ),
    importanceCard(importance, spec, place),
  ];
}

/**
 * @param {import("../trials.js").Column} column
 * @param {object[]} rows
 * @param {object} spec
 * @returns {Axis}
 */
function axisOf({ key, name, of }, rows, spec) {
  const values = rows.map(of).filter((value) => value !== undefined);
  const entry = key.startsWith("params.") ? own(spec.space, name) : undefined;
  const isNumeric = values.every((value) => typeof value === "number");
  const absent = values.length < rows.length ? [[ABSENT, "absent"]] : [];
  const placed = (position) => (row) => (of(row) === undefined ? ABSENT : position(of(row)));
  if (!values.length || !isNumeric || entry?.type === "choice") {
    const labels = [
      ...new Set((isNumeric ? values.toSorted((a, b) => a - b) : values).map((v) => show(v, 17))),
    ];
    if (!isNumeric) labels.sort();
    const heights = new Map(labels.map((label, at) => [label, (at + 0.5) / labels.length]));
    const ticks = labels.filter((_, at) => at % Math.ceil(labels.length / 14) === 0);
    return {
      name,
      ticks: [...ticks.map((label) => [heights.get(label), label]), ...absent],
      at: placed((value) => heights.get(show(value, 17))),
      between: (from, to) => {
        const isInside = (label) => from <= heights.get(label) && heights.get(label) <= to;
        const inside = labels.filter(isInside);
        if (inside.length < 2) return inside.map((label) => ["=", label]);
        return labels.filter((label) => !isInside(label)).map((label) => ["!=", label]);
      },
    };
  }
  const [low, high] = extent(values);
  const isLog = low > 0 && (entry ? entry.log : scaleFor([low, high]) === "log");
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const position = (value) =>
    low === high ? 0.5 : (warp(value) - warp(low)) / (warp(high) - warp(low));
  const round = values.every(Number.isInteger) ? Math.round : Number;
  const valueAt = (height) => unwarp(warp(low) + height * (warp(high) - warp(low)));
  const marks = [0, 0.25, 0.5, 0.75, 1].map((height) => round(valueAt(height)));
  const between = (from, to) => [
    [">=", show(valueAt(from), 4)],
    ["<=", show(valueAt(to), 4)],
  ];
  const ticks = [...new Set(marks)].map((value) => [position(value), show(value, 3)]);
  return { name, ticks: [...ticks, ...absent], at: placed(position), between };
}

/** Plotly's own kind needs WebGL and `eval`, so these are plain lines. */
function coordinates(rows, axes, ranks, colours) {
  const reaches = BANDS.map((share) => Math.ceil(share * Math.min(ranks, MOST / 4)));
  const bandOf = ({ rank }) => reaches.filter((reach) => reach < rank).length;
  const bands = Map.groupBy(rows, bandOf);
  const data = [...bands.keys()]
    .sort()
    .reverse()
    .map((band) => {
      const along = (of) =>
        bands.get(band).flatMap((row) => [...axes.map((a, at) => of(row, a, at)), null]);
      return {
        name: band < 4 ? `best ${reaches[band]}` : "the rest",
        legendrank: band,
        x: along((row, axis, at) => at),
        y: along((row, axis) => axis.at(row)),
        text: along(
          (row) => `#${row.number}, rank ${row.rank}: ${show(row.value)} at step ${row.step}`,
        ),
        customdata: along((row) => row.id),
        hoverinfo: "text",
        mode: "lines",
        line: { color: colours.ramp[band], width: band ? 1.1 : 2 },
        opacity: (band ? 0.8 : 1) * (rows.length > 300 ? 0.55 : 1),
      };
    });
  const label = {
    showarrow: false,
    xanchor: "left",
    xshift: 3,
    bgcolor: colours.card,
    opacity: 0.9,
  };
  const annotations = axes.flatMap(({ ticks }, x) =>
    ticks.map(([y, text]) => ({
      ...label,
      x,
      y,
      text: plain(text, 16),
      font: { size: 11, color: colours.text },
    })),
  );
  const xaxis = {
    tickvals: axes.map((_, at) => at),
    ticktext: axes.map(({ name }) => plain(name, 22)),
    tickfont: { color: colours.text, size: 13 },
    range: [-0.2, axes.length - 0.55],
    gridcolor: colours.muted,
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

/** @param {{step: number, trials: number, shares: Record<string, number>}} importance */
function importanceCard({ step, trials, shares }, spec, place) {
  const rows = Object.entries(shares)
    .sort(([, a], [, b]) => b - a)
    .map(([name, share]) => [name, name, `${(share * 100).toFixed(0)}%`, meter(name, share)]);
  const onchange = (event) => place.change({ step: event.target.value });
  const input = h("input", {
    type: "number",
    min: 1,
    max: spec.max_steps,
    value: String(step),
    onchange,
  });
  return card(
    "Importance",
    [`Optuna's PED-ANOVA, on ${count(trials)} results`, h("label.picker", "at step", input)],
    rows.length
      ? h(".bars", table("Importance", ["Parameter", "Share", "Of all"], rows))
      : empty("Too few results", "It takes five that differ, at one step."),
  );
}
