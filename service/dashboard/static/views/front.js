// The Pareto front: the trade-off between objectives.

import { getCached } from "../api.js";
import { axis, chart, escapeLabel, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { formatCount, formatValue, pluralize } from "../format.js";
import { card, empty, footnote, picker, table, trialLink } from "../parts.js";
import { hasMeans, loadTrialTable, versionOf } from "../trials.js";
import { getOwn } from "../values.js";

/** @import { Dot, Experiment, Figure, Front, Pareto, Route, Spec } from "../../types.js" */
/** @import { Theme, TrialTable } from "../../types.js" */

const MAX_LISTED = 200;

export const hasCharts = true;

/**
 * @param {Experiment} experiment
 * @returns {Promise<[TrialTable, Front]>}
 */
export const load = (experiment) =>
  Promise.all([
    loadTrialTable(experiment),
    getCached(`/dashboard/experiments/${experiment.id}/front`, versionOf(experiment)),
  ]);

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render([trialTable, front], { spec, no_winner }, route) {
  const { pareto, dots, left_out } = front;
  const objectives = Object.keys(spec.objectives ?? {});
  if (objectives.length < 2)
    return card("Pareto front", null, empty("This experiment has only one objective"));
  if (!pareto && !dots.length) return card("Pareto front", null, empty("No results yet"));
  const names = [...new Set([...objectives, ...Object.keys(spec.constraints ?? {})])];
  /**
   * @param {"x" | "y"} key
   * @param {number} at
   */
  const chosenMetric = (key, at) =>
    names.find((name) => name === route.query.get(key)) ?? names[at];
  const [x, y] = [chosenMetric("x", 1), chosenMetric("y", 0)];
  const pickers =
    names.length > 2 &&
    h(
      ".actions",
      picker("X axis", names, x, (x) => route.setQuery({ x })),
      picker("Y axis", names, y, (y) => route.setQuery({ y })),
    );
  const drawing = chart("The Pareto front", 440, (theme) => figure(front, spec, [x, y], theme));
  const unplaced = dots.filter((dot) => !hasPoint(dot, [x, y])).length;
  const notes = [
    hasMeans(spec) && "A dot is the mean of a configuration's repeats, and a cross a single trial.",
    left_out > 0 &&
      `Left out: ${pluralize(left_out, "trial")}, failed, unfinished or beyond a sample.`,
    unplaced > 0 && `Not drawn: ${pluralize(unplaced, "result")} with no finite value on an axis.`,
  ];
  return [
    card(
      "Pareto front",
      pickers,
      h("p.muted", pareto ? summary(pareto) : `So far, ${no_winner}.`),
      drawing,
      footnote(notes.filter(Boolean).join(" ")),
    ),
    pareto &&
      card(
        "On the front",
        hasMeans(spec) && "Means of repeats",
        listing(pareto, names, trialTable.params),
        footnote(pareto.front.length > MAX_LISTED && `These are the first ${MAX_LISTED}.`),
      ),
  ];
}

/**
 * @param {Pick<Dot, "metrics">} dot
 * @param {string[]} axes
 */
const hasPoint = ({ metrics }, axes) =>
  axes.every((name) => Number.isFinite(getOwn(metrics, name)));

/** @param {Pareto} pareto */
function summary({ front, hypervolume, reference }) {
  const corner = Object.entries(reference).map(([name, value]) => `${name} ${formatValue(value)}`);
  return (
    `The front has ${pluralize(front.length, front[0].repeats ? "configuration" : "trial")} at step ${formatCount(front[0].step)}. ` +
    `Hypervolume: ${formatValue(hypervolume)}, from ${corner.join(" and ")}.`
  );
}

/**
 * @param {Pareto} pareto
 * @param {string[]} names
 * @param {TrialTable["params"]} params
 */
function listing({ front, knee }, names, params) {
  const rows = front
    .slice(0, MAX_LISTED)
    .map((each) => [
      ...[each.trial_id, [trialLink(each.trial_id), each.trial_id === knee && " (the knee)"]],
      ...names.map((name) => formatValue(getOwn(each.metrics, name))),
      ...params.map(({ of }) => formatValue(of(each))),
    ]);
  return table("On the front", ["Trial", ...names, ...params.map(({ name }) => name)], rows);
}

/**
 * @param {Front} found
 * @param {Spec} spec
 * @param {[string, string]} axes
 * @param {Theme} theme
 * @returns {Figure}
 */
function figure({ pareto, dots: others }, spec, [x, y], theme) {
  const { objectives = {} } = spec;
  const front = (pareto?.front ?? []).toSorted(
    (a, b) => Number(getOwn(a.metrics, x)) - Number(getOwn(b.metrics, x)),
  );
  /**
   * @param {string} name
   * @param {Omit<Dot, "kind">[]} members
   * @param {object} marker
   * @param {object} [more]
   */
  const dots = (name, members, marker, more) => ({
    name,
    x: members.map(({ metrics }) => getOwn(metrics, x)),
    y: members.map(({ metrics }) => getOwn(metrics, y)),
    customdata: members.map(({ trial_id }) => trial_id),
    hovertext: members.map(
      ({ number, step, metrics }) =>
        `#${number} at step ${step}` +
        [y, x]
          .map((name) => `<br>${escapeLabel(name)}: ${formatValue(getOwn(metrics, name))}`)
          .join(""),
    ),
    hoverinfo: "text",
    mode: "markers",
    marker,
    ...more,
  });
  // With more objectives, a line would suggest a trade-off that this view does not show.
  const showsAllObjectives = Object.keys(objectives).every((name) => name === x || name === y);
  const line = { color: theme.accent, shape: getOwn(objectives, x) === "max" ? "vh" : "hv" };
  const markers = {
    "trained less": { size: 5, color: theme.faint },
    infeasible: { size: 6, color: theme.bad, symbol: "x-thin-open" },
    dominated: { size: 7, color: theme.muted },
  };
  const data = [
    ...Object.entries(markers).map(([kind, marker]) =>
      dots(
        kind,
        others.filter((dot) => dot.kind === kind && hasPoint(dot, [x, y])),
        marker,
      ),
    ),
    dots(
      "front",
      front,
      { size: 9, color: theme.accent },
      showsAllObjectives ? { mode: "lines+markers", line } : {},
    ),
    dots(
      "knee",
      front.filter(({ trial_id }) => trial_id === pareto?.knee),
      { size: 18, color: theme.text, symbol: "circle-open" },
    ),
  ].filter((trace) => trace.x.length);
  /**
   * @param {string} name
   * @param {"x" | "y"} key
   */
  const scaled = (name, key) => axis(name, { type: scaleFor(data.flatMap((trace) => trace[key])) });
  return { data, layout: { showlegend: true, xaxis: scaled(x, "x"), yaxis: scaled(y, "y") } };
}
