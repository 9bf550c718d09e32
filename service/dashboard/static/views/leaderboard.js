// The best value over time, and the trials as a table.

import { getCached } from "../api.js";
import { h } from "../dom.js";
import { abbreviate, formatCount, formatDuration, formatValue } from "../format.js";
import { badge, card, empty, footnote, notice, scroller, trialLink } from "../parts.js";
import {
  hasMeans,
  loadTrialTable,
  selectedTrials,
  sorted,
  versionOf,
  withFilter,
} from "../trials.js";
import { required } from "../values.js";
import * as overTime from "./progress.js";

/** @import { BestSoFar, Column, Experiment, Route, Row, TrialTable } from "../../types.js" */

const PAGE_SIZE = 50;

/**
 * @param {Experiment} experiment
 * @returns {Promise<[TrialTable, BestSoFar]>}
 */
export const load = (experiment) =>
  Promise.all([
    loadTrialTable(experiment),
    getCached(`/dashboard/experiments/${experiment.id}/progress`, versionOf(experiment)),
  ]);

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render([trialTable, progress], experiment, route) {
  if (!trialTable.rows.length) {
    return card(
      "Leaderboard",
      null,
      empty("No trials", experiment.state === "running" && "They appear as workers take them."),
    );
  }
  const { rows, box } = withFilter(route, trialTable);
  const omitted = experiment.trials - trialTable.rows.length;
  return [
    progress.records.length > 0 && overTime.render(progress, experiment),
    card(
      "Leaderboard",
      box,
      experiment.leaderboard_warning && notice("warning", experiment.leaderboard_warning),
      trialTable.rows.length > 20000 &&
        omitted > 0 &&
        notice(
          "info",
          `${formatCount(omitted)} trials are not shown. An export includes them all.`,
        ),
      rows.length
        ? standings(rows, trialTable.columns, experiment, route)
        : empty("No trial matches"),
      footnote(
        hasMeans(experiment.spec) &&
          "Repeats of one configuration share a rank, which goes by their mean. " +
            "The other columns are each trial's own.",
      ),
    ),
  ];
}

/**
 * Make one page of the sorted table, and the buttons below it.
 * @param {Row[]} rows
 * @param {Column[]} columns
 * @param {Experiment} experiment
 * @param {Route} route
 */
function standings(rows, columns, { id }, route) {
  const [, minus, key] = required((route.query.get("sort") ?? "rank").match(/^(-?)(.*)/s));
  const by = columns.find((column) => column.key === key) ?? columns[0];
  const pages = Math.ceil(rows.length / PAGE_SIZE);
  const page = Math.min(Math.max(parseInt(route.query.get("page") ?? "") || 1, 1), pages);
  const shown = sorted(rows, by, Boolean(minus)).slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
  const ticked = selectedTrials(route);
  /** @param {Column} column */
  const heading = (column) => {
    const order = column === by && (minus ? "descending" : "ascending");
    const sort = (order === "ascending" ? "-" : "") + column.key;
    const button = h(
      "button",
      { onclick: () => route.setQuery({ sort, page: null }) },
      column.name,
    );
    return h("th", { key: column.key, scope: "col", "aria-sort": order }, button);
  };
  /** @param {Row} row */
  const checkbox = ({ number }) => {
    const others = ticked.filter((each) => each !== number);
    const checked = others.length < ticked.length;
    const onchange = () =>
      route.setQuery({ trials: (checked ? others : [...others, number]).join() });
    return h("input", {
      type: "checkbox",
      checked,
      onchange,
      "aria-label": `Choose trial ${number}`,
    });
  };
  /**
   * @param {string} text
   * @param {number} to
   */
  const pageButton = (text, to) =>
    h(
      "button",
      {
        key: text,
        "aria-disabled": String(to < 1 || to > pages),
        onclick: () => route.setQuery({ page: to }),
      },
      text,
    );
  const texts = columns.map(({ of }) =>
    abbreviate(
      shown.map((row) => formatValue(of(row))),
      32,
    ),
  );
  const compare = `#/experiments/${id}/compare?${route.query}`;
  return [
    scroller(
      "Trials",
      h("thead", h("tr", h("th", h("span.unseen", "Chosen")), columns.map(heading))),
      h(
        "tbody",
        shown.map((row, at) =>
          h(
            "tr",
            { key: row.id },
            h("td", checkbox(row)),
            columns.map((column, place) => cell(column, row, texts[place][at])),
          ),
        ),
      ),
    ),
    h(
      "footer",
      h(
        "",
        ticked.length > 0 && h("a.button.primary", { href: compare }, `Compare ${ticked.length}`),
      ),
      pages > 1 &&
        h(
          ".actions",
          pageButton("Previous", page - 1),
          `${page} of ${formatCount(pages)}`,
          pageButton("Next", page + 1),
        ),
    ),
  ];
}

/**
 * @param {Column} column
 * @param {Row} row
 * @param {string} text
 */
function cell({ key, of }, row, text) {
  if (key === "number") return h("td", trialLink(row.id));
  if (key === "state") return h("td", badge(row.state));
  if (key === "seconds") return h("td.muted", formatDuration(row.seconds));
  if (key === "feasible" && row.breach) return h("td", { title: row.breach }, badge("infeasible"));
  return h(key === "value" ? "td.strong" : "td", { title: formatValue(of(row), 17) }, text);
}
