// A league: the win rates between snapshots, and the snapshots by rating.

import { getCached } from "../api.js";
import { h } from "../dom.js";
import { formatCount, formatValue } from "../format.js";
import { card, empty, footnote, picker, scroller, table, trialLink } from "../parts.js";
import { versionOf } from "../trials.js";

/** @import { Experiment, League, Route, Snapshot } from "../../types.js" */

/**
 * A snapshot, its index in the league's list, and its results by the opponent's index.
 * @typedef {Snapshot & {at: number, scores: Map<number, MatchRecord>}} Player
 * @typedef {[wins: number, draws: number, losses: number]} MatchRecord
 */

const MAX_ROWS = 15;
const MAX_LISTED = 20;

/**
 * @param {Experiment} experiment
 * @returns {Promise<League> | null}
 */
export const load = (experiment) =>
  experiment.spec.scheduler.name === "league"
    ? getCached(`/experiments/${experiment.id}/league`, versionOf(experiment))
    : null;

/**
 * @param {League | null} league
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render(league, experiment, route) {
  if (!league) return card("Win rates", null, empty("This experiment is not a league"));
  if (!league.matches.length) {
    return card(
      "Win rates",
      null,
      empty("No matches yet", "Matches appear when an interval ends."),
    );
  }
  /** @type {Player[]} */
  const snapshots = league.snapshots.map((each, at) => ({ ...each, at, scores: new Map() }));
  for (const { player, opponent, wins, draws, losses } of league.matches) {
    snapshots[player].scores.set(opponent, [wins, draws, losses]);
    snapshots[opponent].scores.set(player, [losses, draws, wins]);
  }
  snapshots.sort((a, b) => a.step - b.step || a.number - b.number);
  const steps = [...new Set(snapshots.map(({ step }) => String(step)))].reverse();
  const upto = steps.find((step) => step === route.query.get("step")) ?? "the latest";
  const shown = snapshots.filter(({ step }) => !(step > Number(upto)));
  /** @param {string} step */
  const choose = (step) => route.setQuery({ step: steps.includes(step) ? step : null });
  return [
    card(
      "Win rates",
      picker("Up to step", ["the latest", ...steps], upto, choose),
      h(
        "p.muted",
        "The row's share of the points, in %. A draw is half a win, and × marks an exploiter.",
      ),
      rates(shown.slice(-MAX_ROWS).reverse(), snapshots),
      footnote(
        shown.length > MAX_ROWS &&
          `The rows are the last ${MAX_ROWS} snapshots up to that step, with all their opponents.`,
      ),
    ),
    card(
      "The strongest snapshots",
      `The best ${MAX_LISTED} of the main agents. Exploiters are specialists, and are not ranked.`,
      strongest(shown.filter(({ role }) => role === "main")),
    ),
  ];
}

/** @param {Snapshot} snapshot */
const label = ({ number, step, role }) => `#${number}${role === "main" ? "" : "×"} at ${step}`;

/**
 * Make the matrix of win rates, with a column for each opponent that a row has played.
 * @param {Player[]} rows
 * @param {Player[]} all
 */
function rates(rows, all) {
  const columns = all.filter(({ at }) => rows.some(({ scores }) => scores.has(at))).reverse();
  /** @param {Player} each */
  const heading = (each) => h("th", { key: each.at, scope: "col" }, h("span", label(each)));
  /** @param {Player} row */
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

/**
 * @param {Player} row
 * @param {Player} column
 */
function cell(row, column) {
  const [wins, draws, losses] = row.scores.get(column.at) ?? [0, 0, 0];
  const games = wins + draws + losses;
  if (!games) return h("td");
  const share = (wins + draws / 2) / games;
  const colour = `var(${share < 0.5 ? "--bad" : "--good"}) ${Math.abs(share - 0.5) * 110}%`;
  const record = `${wins} won, ${draws} drawn, ${losses} lost`;
  const title = `${label(row)} against ${label(column)}: ${record}`;
  const style = `background: color-mix(in srgb, ${colour}, transparent)`;
  return h("td", { title, style }, String(Math.round(100 * share)));
}

/** @param {Player[]} snapshots */
function strongest(snapshots) {
  const rows = snapshots
    .toSorted((a, b) => b.rating - a.rating)
    .slice(0, MAX_LISTED)
    .map((each) => [
      ...[each.at, trialLink(each.trial_id), formatCount(each.step)],
      `${formatValue(each.rating)} ± ${formatValue(each.rating_error)}`,
      formatCount([...each.scores.values()].flat().reduce((sum, games) => sum + games, 0)),
      each.is_kept ? "kept" : "dropped",
    ]);
  return table("Snapshots", ["Trial", "Step", "Rating", "Games", "Checkpoint"], rows);
}
