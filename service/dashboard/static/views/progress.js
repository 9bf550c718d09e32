// The best value over time. It is drawn in plain SVG because it is on an experiment's first tab,
// and Plotly takes a second to load.

import { extent, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { formatValue, timeUnit } from "../format.js";
import { card, footnote } from "../parts.js";
import { grid, scale, stretched } from "../svg.js";
import { hasMeans } from "../trials.js";
import { last } from "../values.js";

/** @import { BestSoFar, Experiment, ScorePoint } from "../../types.js" */

/**
 * @param {BestSoFar} progress
 * @param {Experiment} experiment
 */
export function render({ records, dots, end }, { id, spec }) {
  /** @param {ScorePoint} point */
  const value = ([, score]) => (spec.mode === "min" ? score : -score);
  // Leave out the worst fifth, which would flatten the rest.
  const scores = dots.map(([, score]) => score).sort((a, b) => a - b);
  const worst = scores.length < 10 ? Infinity : scores[Math.floor(scores.length * 0.8)];
  /** @param {ScorePoint} point */
  const isNear = ([, score]) => score <= worst;
  const [near, bests] = [[...dots, ...records].filter(isNear), records.filter(isNear)];
  const values = near.map(value);
  const [unit, unitName] = timeUnit(end);
  const xScale = scale(0, Math.max(end, last(records)[0]) / unit, false);
  const [low, high] = extent(values);
  const yScale = scale(low, high, scaleFor(values) === "log");
  /** @param {ScorePoint} point */
  const x = ([seconds]) => xScale.at(seconds / unit).toFixed(2);
  /** @param {ScorePoint} point */
  const y = (point) => (100 - yScale.at(value(point))).toFixed(2);
  /** @param {ScorePoint} point */
  const dot = (point) => {
    const [, , number, step] = point;
    const onclick = () => (location.hash = `#/trials/${id}-${number}`);
    const title = h("svg:title", `#${number} at step ${step}: ${formatValue(value(point))}`);
    return h("svg:circle", { cx: `${x(point)}%`, cy: `${y(point)}%`, r: 2.5, onclick }, title);
  };
  const stairs = bests.map((point) => `H${x(point)}V${y(point)}`).join("");
  const drawing = h(
    "svg:svg",
    {
      role: "img",
      "aria-label": `The best ${spec.metric} over time: ${formatValue(value(last(records)))}`,
    },
    grid(xScale, yScale),
    near.slice(0, 1000).map(dot),
    stretched(h("svg:path", { d: `M${x(bests[0])} ${y(bests[0])}${stairs}H100` })),
  );
  const about = `${spec.metric} at any step, by ${unitName}. A dot is a job's end or a new best.`;
  const notes = [
    hasMeans(spec) && "These are single trials, and the leaderboard ranks means.",
    spec.constraints && "Only feasible results count.",
    near.length < dots.length + records.length && "The worst fifth is left out.",
    dots.length > 300 && "Of many jobs, the dots are a sample.",
  ];
  const note = footnote(notes.filter(Boolean).join(" "));
  return card("Best over time", about, h(".progress", drawing), note);
}
