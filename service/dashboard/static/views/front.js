// The Pareto front: what one objective costs in another.

import { getOnce } from "../api.js";
import { axis, chart, plain, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { count, own, show } from "../format.js";
import { card, empty, picker, table, trialLink } from "../parts.js";
import { loadBoard, sample, versionOf } from "../trials.js";

const MOST_DOTS = 2000;
const MOST_LISTED = 200;

/** @param {object} experiment */
export const load = (experiment) =>
  Promise.all([
    loadBoard(experiment),
    getOnce(`/experiments/${experiment.id}/leaderboard?limit=1`, versionOf(experiment)),
  ]);

/**
 * @param {[import("../trials.js").Board, {pareto?: object, note?: string}]} data
 * @param {object} experiment
 * @param {import("../app.js").Place} place
 */
export function render([board, { pareto, note }], { spec }, place) {
  const objectives = Object.keys(spec.objectives ?? {});
  if (objectives.length < 2) return card("Pareto front", null, empty("There is one objective"));
  if (!pareto && !note) return card("Pareto front", null, empty("No results yet"));
  const names = [...new Set([...objectives, ...Object.keys(spec.constraints ?? {})])];
  const chosen = (key, at) => names.find((name) => name === place.query.get(key)) ?? names[at];
  const [x, y] = [chosen("x", 1), chosen("y", 0)];
  const pickers =
    names.length > 2 &&
    h(
      ".actions",
      picker("Across", names, x, (x) => place.change({ x })),
      picker("Up", names, y, (y) => place.change({ y })),
    );
  const drawing = chart("The Pareto front", 440, (colours) =>
    figure(board.rows, pareto, spec, [x, y], colours),
  );
  return [
    card(
      "Pareto front",
      pickers,
      h("p.muted", pareto ? about(pareto) : `So far, ${note}.`),
      drawing,
    ),
    pareto && card("On the front", null, listing(pareto, names, board.params)),
  ];
}

/** @param {object} pareto @returns {string} */
function about({ front, hypervolume, reference }) {
  const corner = Object.entries(reference).map(([name, value]) => `${name} ${show(value)}`);
  return (
    `${count(front.length)} at step ${count(front[0].step)} that nothing beats on all objectives. ` +
    `Hypervolume: ${show(hypervolume)}, from ${corner.join(" and ")}.`
  );
}

/** @param {object} pareto @param {string[]} names @param {import("../trials.js").Column[]} params */
function listing({ front, knee }, names, params) {
  const rows = front
    .slice(0, MOST_LISTED)
    .map((each) => [
      ...[each.trial_id, [trialLink(each.trial_id), each.trial_id === knee && " (the knee)"]],
      ...names.map((name) => show(own(each.metrics, name))),
      ...params.map(({ of }) => show(of(each))),
    ]);
  return table("On the front", ["Trial", ...names, ...params.map(({ name }) => name)], rows);
}

/** @param {object[]} rows @param {object | undefined} pareto @param {string[]} axes */
function figure(rows, pareto, spec, [x, y], colours) {
  const front = (pareto?.front ?? []).map((each) => ({ ...each, id: each.trial_id }));
  front.sort((a, b) => own(a.metrics, x) - own(b.metrics, x));
  const onFront = new Set(front.map(({ id }) => id));
  const hasPoint = ({ metrics }) => [x, y].every((name) => Number.isFinite(own(metrics, name)));
  const isOut = ({ metrics }) =>
    Object.entries(spec.constraints ?? {}).some(
      ([name, { min, max }]) => own(metrics, name) < min || own(metrics, name) > max,
    );
  const isSound = ({ state }) => !["failed", "diverged"].includes(state);
  const rest = rows.filter((row) => hasPoint(row) && isSound(row) && !onFront.has(row.id));
  const others = sample(rest, MOST_DOTS);
  const isLevel = (row) => row.state === "completed" || row.step >= front[0]?.step;
  const dots = (name, members, marker, more) => ({
    name,
    x: members.map(({ metrics }) => own(metrics, x)),
    y: members.map(({ metrics }) => own(metrics, y)),
    customdata: members.map(({ id }) => id),
    hovertext: members.map(
      ({ number, step, metrics }) =>
        `#${number} at step ${step}` +
        [y, x].map((name) => `<br>${plain(name)}: ${show(own(metrics, name))}`).join(""),
    ),
    hoverinfo: "text",
    mode: "markers",
    marker,
    ...more,
  });
  const feasible = others.filter((row) => !isOut(row));
  // With more objectives, a line would suggest a trade-off that this view does not show.
  const isFlat = Object.keys(spec.objectives).every((name) => name === x || name === y);
  const line = { color: colours.accent, shape: own(spec.objectives, x) === "max" ? "vh" : "hv" };
  const data = [
    dots(
      "trained less",
      feasible.filter((row) => !isLevel(row)),
      { size: 5, color: colours.faint },
    ),
    dots("infeasible", others.filter(isOut), {
      size: 6,
      color: colours.bad,
      symbol: "x-thin-open",
    }),
    dots("dominated", feasible.filter(isLevel), { size: 7, color: colours.muted }),
    dots(
      "front",
      front,
      { size: 9, color: colours.accent },
      isFlat && { mode: "lines+markers", line },
    ),
    dots(
      "knee",
      front.filter(({ id }) => id === pareto.knee),
      { size: 18, color: colours.text, symbol: "circle-open" },
    ),
  ].filter((trace) => trace.x.length);
  const scaled = (name, key) => axis(name, { type: scaleFor(data.flatMap((trace) => trace[key])) });
  return { data, layout: { showlegend: true, xaxis: scaled(x, "x"), yaxis: scaled(y, "y") } };
}
