// A league: who beats whom, and the snapshots by rating.

import { getOnce } from "../api.js";
import { h } from "../dom.js";
import { count, show } from "../format.js";
import { card, empty, picker, scroller, table, trialLink } from "../parts.js";
import { versionOf } from "../trials.js";

const MOST_ROWS = 15;
const MOST_LISTED = 20;

/** @param {object} experiment */
export const load = (experiment) =>
  experiment.spec.scheduler.name === "league"
    ? getOnce(`/experiments/${experiment.id}/league`, versionOf(experiment))
    : null;

/**
 * @param {{snapshots: object[], matches: object[]} | null} league
 * @param {object} experiment
 * @param {import("../app.js").Place} place
 */
export function render(league, experiment, place) {
  if (!league) return card("Win rates", null, empty("This is no league"));
  if (!league.matches.length) {
    return card("Win rates", null, empty("No matches yet", "They count when an interval ends."));
  }
  const snapshots = league.snapshots.map((each, at) => ({ ...each, at, scores: new Map() }));
  for (const { player, opponent, wins, draws, losses } of league.matches) {
    snapshots[player].scores.set(opponent, [wins, draws, losses]);
    snapshots[opponent].scores.set(player, [losses, draws, wins]);
  }
  snapshots.sort((a, b) => a.step - b.step || a.number - b.number);
  const steps = [...new Set(snapshots.map(({ step }) => String(step)))].reverse();
  const upto = steps.find((step) => step === place.query.get("step")) ?? "the latest";
  const shown = snapshots.filter(({ step }) => !(step > Number(upto)));
  const choose = (step) => place.change({ step: steps.includes(step) ? step : null });
  return [
    card(
      "Win rates",
      picker("Up to step", ["the latest", ...steps], upto, choose),
      h(
        "p.muted",
        "The row's share of the points, in %. A draw is half a win, and × marks an exploiter.",
      ),
      rates(shown.slice(-MOST_ROWS).reverse(), shown),
    ),
    card("The strongest snapshots", null, strongest(shown)),
  ];
}

/** @param {object} snapshot */
const label = ({ number, step, role }) => `#${number}${role === "main" ? "" : "×"} at ${step}`;

/** @param {object[]} rows @param {object[]} all */
function rates(rows, all) {
  const columns = all.filter(({ at }) => rows.some(({ scores }) => scores.has(at))).reverse();
  const heading = (each) => h("th", { key: each.at, scope: "col" }, h("span", label(each)));
  const line = (row) =>
    h(
      "tr",
      { key: row.at },
      h("th", { scope: "row" }, trialLink(row.trial_id, label(row))),
      columns.map((column) => cell(row, column)),
    );
  const head = h("thead", h("tr", h("th", h("span.unseen", "Snapshot")), columns.map(heading)));
  return h(".rates", scroller("Win rates", head, h("tbody", rows.map(line))));
}

/** @param {object} row @param {object} column */
function cell(row, column) {
  const [wins, draws, losses] = row.scores.get(column.at) ?? [0, 0, 0];
  const games = wins + draws + losses;
  if (!games) return h("td");
  const share = (wins + draws / 2) / games;
  const colour = `var(${share < 0.5 ? "--bad" : "--good"}) ${Math.abs(share - 0.5) * 110}%`;
  const title = `${label(row)} against ${label(column)}: ${wins} won, ${draws} drawn, ${losses} lost`;
  const style = `background: color-mix(in srgb, ${colour}, transparent)`;
  return h("td", { title, style }, String(Math.round(100 * share)));
}

/** @param {object[]} snapshots */
function strongest(snapshots) {
  const rows = snapshots
    .toSorted((a, b) => b.rating - a.rating)
    .slice(0, MOST_LISTED)
    .map((each) => [
      ...[each.at, trialLink(each.trial_id), count(each.step), each.role],
      `${show(each.rating)} ± ${show(each.rating_error)}`,
      count([...each.scores.values()].flat().reduce((sum, games) => sum + games, 0)),
      each.is_kept ? "kept" : "dropped",
    ]);
  return table("Snapshots", ["Trial", "Step", "Role", "Rating", "Games", "Checkpoint"], rows);
}
