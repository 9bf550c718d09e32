// The best value over time, and the trials as a table.

import { getOnce } from "../api.js";
import { h } from "../dom.js";
import { count, duration, show } from "../format.js";
import { badge, card, empty, notice, scroller, trialLink } from "../parts.js";
import { chosen, loadBoard, sorted, versionOf, withFilter } from "../trials.js";
import * as overTime from "./progress.js";

const PAGE = 50;

/** @param {object} experiment */
export const load = (experiment) =>
  Promise.all([
    loadBoard(experiment),
    getOnce(`/dashboard/experiments/${experiment.id}/progress`, versionOf(experiment)),
  ]);

/**
 * @param {[import("../trials.js").Board, object]} data
 * @param {object} experiment
 * @param {import("../app.js").Place} place
 */
export function render([board, progress], experiment, place) {
  if (!board.rows.length) {
    return card(
      "Leaderboard",
      null,
      empty("No trials", experiment.state === "running" && "They appear as workers take them."),
    );
  }
  const { rows, box } = withFilter(place, board);
  const omitted = experiment.trials - board.rows.length;
  return [
    progress.records.length > 0 && overTime.render(progress, experiment),
    card(
      "Leaderboard",
      box,
      omitted > 1000 &&
        notice("info", `${count(omitted)} trials are left out; export has them all.`),
      rows.length ? standings(rows, board.columns, experiment, place) : empty("No trial matches"),
    ),
  ];
}

/**
 * @param {object[]} rows
 * @param {import("../trials.js").Column[]} columns
 * @param {object} experiment
 */
function standings(rows, columns, { id }, place) {
  const [, minus, key] = (place.query.get("sort") ?? "rank").match(/^(-?)(.*)/s);
  const by = columns.find((column) => column.key === key) ?? columns[0];
  const pages = Math.ceil(rows.length / PAGE);
  const page = Math.min(Math.max(parseInt(place.query.get("page")) || 1, 1), pages);
  const shown = sorted(rows, by, Boolean(minus)).slice((page - 1) * PAGE, page * PAGE);
  const ticked = chosen(place);
  const heading = (column) => {
    const order = column === by && (minus ? "descending" : "ascending");
    const sort = (order === "ascending" ? "-" : "") + column.key;
    const button = h("button", { onclick: () => place.change({ sort, page: null }) }, column.name);
    return h("th", { key: column.key, scope: "col", "aria-sort": order }, button);
  };
  const tick = ({ number }) => {
    const others = ticked.filter((each) => each !== number);
    const checked = others.length < ticked.length;
    const onchange = () =>
      place.change({ trials: (checked ? others : [...others, number]).join() });
    return h("input", {
      type: "checkbox",
      checked,
      onchange,
      "aria-label": `Choose trial ${number}`,
    });
  };
  const turn = (text, to) =>
    h(
      "button",
      {
        key: text,
        "aria-disabled": String(to < 1 || to > pages),
        onclick: () => place.change({ page: to }),
      },
      text,
    );
  const compare = `#/experiments/${id}/compare?${place.query}`;
  return [
    scroller(
      "Trials",
      h("thead", h("tr", h("th", h("span.unseen", "Chosen")), columns.map(heading))),
      h(
        "tbody",
        shown.map((row) =>
          h(
            "tr",
            { key: row.id },
            h("td", tick(row)),
            columns.map((c) => cell(c, row)),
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
          turn("Previous", page - 1),
          `${page} of ${count(pages)}`,
          turn("Next", page + 1),
        ),
    ),
  ];
}

/** @param {import("../trials.js").Column} column @param {object} row */
function cell({ key, of }, row) {
  if (key === "number") return h("td", trialLink(row.id));
  if (key === "state") return h("td", badge(row.state));
  if (key === "seconds") return h("td.muted", duration(row.seconds));
  return h(
    key === "value" ? "td.strong" : "td.clipped",
    { title: show(of(row), 17) },
    show(of(row)),
  );
}
