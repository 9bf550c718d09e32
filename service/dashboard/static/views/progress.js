// The best value over time. It is plain SVG: this is the first view, and Plotly takes a second to
// load.

import { extent, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { show, timeUnit } from "../format.js";
import { card } from "../parts.js";

/** @typedef {[seconds: number, score: number, trial: number, step: number]} Point */

/** @param {{records: Point[], dots: Point[], end: number}} progress @param {object} experiment */
export function render({ records, dots, end }, { id, spec }) {
  const value = ([, score]) => (spec.mode === "min" ? score : -score);
  // The worst few would flatten all the rest.
  const scores = dots.map(([, score]) => score).sort((a, b) => a - b);
  const worst = scores.length < 10 ? Infinity : scores[Math.floor(scores.length * 0.8)];
  const isNear = ([, score]) => score <= worst;
  const [near, bests] = [[...dots, ...records].filter(isNear), records.filter(isNear)];
  const values = near.map(value);
  const [unit, unitName] = timeUnit(end);
  const across = scale(0, Math.max(end, records.at(-1)[0]) / unit, false);
  const [low, high] = extent(values);
  const up = scale(low, high, scaleFor(values) === "log");
  const x = ([seconds]) => across.at(seconds / unit).toFixed(2);
  const y = (point) => (100 - up.at(value(point))).toFixed(2);
  const dot = (point) => {
    const [, , number, step] = point;
    const onclick = () => (location.hash = `#/trials/${id}-${number}`);
    const title = h("svg:title", `#${number} at step ${step}: ${show(value(point))}`);
    return h("svg:circle", { cx: `${x(point)}%`, cy: `${y(point)}%`, r: 2.5, onclick }, title);
  };
  const stairs = bests.map((point) => `H${x(point)}V${y(point)}`).join("");
  const drawing = h(
    "svg:svg",
    {
      role: "img",
      "aria-label": `The best ${spec.metric} over time: ${show(value(records.at(-1)))}`,
    },
    up.ticks.map((tick) => {
      const height = `${100 - up.at(tick)}%`;
      return [
        h("svg:line", { x2: "100%", y1: height, y2: height }),
        h("svg:text", { x: -8, y: height, dy: 4, "text-anchor": "end" }, show(tick, 8)),
      ];
    }),
    across.ticks.map((tick) =>
      h(
        "svg:text",
        { x: `${across.at(tick)}%`, y: "100%", dy: 22, "text-anchor": "middle" },
        show(tick),
      ),
    ),
    near.slice(0, 1000).map(dot),
    h(
      "svg:svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      h("svg:path", { d: `M${x(bests[0])} ${y(bests[0])}${stairs}H100` }),
    ),
  );
  const about = `${spec.metric} at any step, by ${unitName}. A dot is a job's end or a new best.`;
  return card("Best over time", about, h(".progress", drawing));
}

/**
 * @param {number} low @param {number} high @param {boolean} isLog
 * @returns {{at: (value: number) => number, ticks: number[]}} `at` runs from 0 to 100.
 */
function scale(low, high, isLog) {
  const [from, to] = isLog ? [Math.log10(low), Math.log10(high)] : [low, high];
  if (!(to - from > 1e-300 && to - from < Infinity)) return { at: () => 50, ticks: [low] };
  const power = 10 ** Math.floor(Math.log10((to - from) / 5));
  const round = [1, 2, 5, 10].map((n) => n * power).find((gap) => (to - from) / gap <= 6);
  const gap = isLog ? Math.max(round, 1) : round;
  const marks = [0, 1, 2, 3, 4, 5, 6].map((n) => (Math.ceil(from / gap) + n) * gap);
  return {
    at: (value) => (100 * ((isLog ? Math.log10(value) : value) - from)) / (to - from),
    ticks: marks.filter((mark) => mark <= to).map((mark) => (isLog ? 10 ** mark : mark)),
  };
}
