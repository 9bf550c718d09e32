// Charts in plain SVG, which need not wait the second that Plotly takes to load.

import { extent } from "./charts.js";
import { h } from "./dom.js";
import { formatValue } from "./format.js";
import { isNumber } from "./values.js";

/** @import { AxisLayout, Child } from "../types.js" */

/** @typedef {{at: (value: number) => number, ticks: number[]}} Scale */
/** @typedef {{x: number[], y: (number | null)[], line: {color: string, width: number}}} Line */

/**
 * Make a scale with round ticks. Its `at` maps a value to a percentage of the axis.
 * @param {number} low
 * @param {number} high
 * @param {boolean} isLog
 * @returns {Scale}
 */
export function scale(low, high, isLog) {
  const [from, to] = isLog ? [Math.log10(low), Math.log10(high)] : [low, high];
  if (!(to - from > 1e-300 && to - from < Infinity)) return { at: () => 50, ticks: [low] };
  const power = 10 ** Math.floor(Math.log10((to - from) / 5));
  const round =
    [1, 2, 5, 10].map((n) => n * power).find((gap) => (to - from) / gap <= 6) ?? 10 * power;
  const gap = isLog ? Math.max(round, 1) : round;
  const marks = [0, 1, 2, 3, 4, 5, 6].map((n) => (Math.ceil(from / gap) + n) * gap);
  return {
    at: (value) => (100 * ((isLog ? Math.log10(value) : value) - from)) / (to - from),
    ticks: marks.filter((mark) => mark <= to).map((mark) => (isLog ? 10 ** mark : mark)),
  };
}

/**
 * Draw the ticks of both axes.
 * @param {Scale} xScale
 * @param {Scale} yScale
 */
export const grid = (xScale, yScale) => [
  yScale.ticks.map((tick) => {
    const height = `${100 - yScale.at(tick)}%`;
    return [
      h("svg:line", { x2: "100%", y1: height, y2: height }),
      h("svg:text", { x: -8, y: height, dy: 4, "text-anchor": "end" }, formatValue(tick, 8)),
    ];
  }),
  xScale.ticks.map((tick) =>
    h(
      "svg:text",
      { x: `${xScale.at(tick)}%`, y: "100%", dy: 22, "text-anchor": "middle" },
      formatValue(tick),
    ),
  ),
];

/**
 * Hold paths whose coordinates are percentages.
 * @param {Child} paths
 */
export const stretched = (paths) =>
  h("svg:svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, paths);

/**
 * Draw lines in place of the chart that follows, until Plotly has drawn that.
 * @param {Line[]} lines
 * @param {AxisLayout} yAxis
 */
export function preview(lines, { type, autorangeoptions }) {
  const isLog = type === "log";
  /**
   * @param {unknown} value
   * @returns {value is number}
   */
  const isDrawn = (value) => isNumber(value) && (!isLog || value > 0);
  const [low, high] = extent(lines.flatMap(({ y }) => y).filter(isDrawn));
  const { clipmin = low, clipmax = high } = autorangeoptions ?? {};
  const [first, last] = extent(lines.flatMap(({ x }) => x));
  const [xScale, yScale] = [scale(first, last, false), scale(clipmin, clipmax, isLog)];
  const paths = lines.map(({ x, y, line: { color, width } }) => {
    const moves = y.map((value, at) =>
      isDrawn(value)
        ? `${isDrawn(y[at - 1]) ? "L" : "M"}${xScale.at(x[at])} ${100 - yScale.at(value)}h0`
        : "",
    );
    return h("svg:path", { d: moves.join(""), style: `stroke: ${color}; stroke-width: ${width}` });
  });
  const drawing = h("svg:svg", grid(xScale, yScale), stretched(paths));
  return h(".progress.preview", { key: "preview", "aria-hidden": "true" }, drawing);
}
