// The Pareto front: the trade-off between objectives.

import { getCached } from "../api.js";
import { axis, chart, escapeLabel, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { formatCount, formatValue, pluralize } from "../format.js";
import { card, empty, picker, table, trialLink } from "../parts.js";
import { loadTrialTable, sample, versionOf } from "../trials.js";
import { getOwn } from "../values.js";

/** @import { Experiment, Figure, Leaderboard, Pareto, Route, Row, Spec } from "../../types.js" */
/** @import { Theme, TrialTable } from "../../types.js" */

/** @typedef {Pick<Row, "id" | "number" | "step" | "metrics">} Dot */

const MAX_DOTS = 2000;
const MAX_LISTED = 200;

/**
 * @param {Experiment} experiment
 * @returns {Promise<[TrialTable, Leaderboard]>}
 */
export const load = (experiment) =>
  Promise.all([
    loadTrialTable(experiment),
    getCached(`/experiments/${experiment.id}/leaderboard?limit=1`, versionOf(experiment)),
  ]);

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render([trialTable, { pareto, note }], { spec }, route) {
  const objectives = Object.keys(spec.objectives ?? {});
  if (objectives.length < 2)
    return card("Pareto front", null, empty("This experiment has only one objective"));
  if (!pareto && !note) return card("Pareto front", null, empty("No results yet"));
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
  const drawing = chart("The Pareto front", 440, (theme) =>
    figure(trialTable.rows, pareto, spec, [x, y], theme),
  );
  return [
    card(
      "Pareto front",
      pickers,
      h("p.muted", pareto ? summary(pareto) : `So far, ${note}.`),
      drawing,
    ),
    pareto && card("On the front", null, listing(pareto, names, trialTable.params)),
  ];
}

/** @param {Pareto} pareto */
function summary({ front, hypervolume, reference }) {
  const corner = Object.entries(reference).map(([name, value]) => `${name} ${formatValue(value)}`);
  return (
    `The front has ${pluralize(front.length, "trial")} at step ${formatCount(front[0].step)}. ` +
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
 * @param {Row[]} rows
 * @param {Pareto | undefined} pareto
 * @param {Spec} spec
 * @param {[string, string]} axes
 * @param {Theme} theme
 * @returns {Figure}
 */
function figure(rows, pareto, spec, [x, y], theme) {
  const { objectives = {} } = spec;
  const front = (pareto?.front ?? []).map((each) => ({ ...each, id: each.trial_id }));
  front.sort((a, b) => Number(getOwn(a.metrics, x)) - Number(getOwn(b.metrics, x)));
  const onFront = new Set(front.map(({ id }) => id));
  /** @param {Row} row */
  const hasPoint = ({ metrics }) => [x, y].every((name) => Number.isFinite(getOwn(metrics, name)));
  /** @param {Row} row */
  const isInfeasible = ({ metrics }) =>
    Object.entries(spec.constraints ?? {}).some(([name, { min = -Infinity, max = Infinity }]) => {
      const value = Number(getOwn(metrics, name));
      return value < min || value > max;
    });
  /** @param {Row} row */
  const isHealthy = ({ state }) => !["failed", "diverged"].includes(state);
  const rest = rows.filter((row) => hasPoint(row) && isHealthy(row) && !onFront.has(row.id));
  const others = sample(rest, MAX_DOTS);
  /** @param {Row} row */
  const isComparable = (row) => row.state === "completed" || row.step >= front[0]?.step;
  /**
   * @param {string} name
   * @param {Dot[]} members
   * @param {object} marker
   * @param {object} [more]
   */
  const dots = (name, members, marker, more) => ({
    name,
    x: members.map(({ metrics }) => getOwn(metrics, x)),
    y: members.map(({ metrics }) => getOwn(metrics, y)),
    customdata: members.map(({ id }) => id),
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
  const feasible = others.filter((row) => !isInfeasible(row));
  // With more objectives, a line would suggest a trade-off that this view does not show.
  const showsAllObjectives = Object.keys(objectives).every((name) => name === x || name === y);
  const line = { color: theme.accent, shape: getOwn(objectives, x) === "max" ? "vh" : "hv" };
  const data = [
    dots(
      "trained less",
      feasible.filter((row) => !isComparable(row)),
      { size: 5, color: theme.faint },
    ),
    dots("infeasible", others.filter(isInfeasible), {
      size: 6,
      color: theme.bad,
      symbol: "x-thin-open",
    }),
    dots("dominated", feasible.filter(isComparable), { size: 7, color: theme.muted }),
    dots(
      "front",
      front,
      { size: 9, color: theme.accent },
      showsAllObjectives ? { mode: "lines+markers", line } : {},
    ),
    dots(
      "knee",
      front.filter(({ id }) => id === pareto?.knee),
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
