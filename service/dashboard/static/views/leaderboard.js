// The best value over time, and the trials as a table.

import { getOnce } from "../api.js";
import { axis, chart, plain, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { count, duration, show, timeUnit } from "../format.js";
import { badge, card, empty, notice, scroller, trialLink } from "../parts.js";
import { chosen, loadBoard, sorted, versionOf, withFilter } from "../trials.js";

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
    progress.records.length > 0 &&
      card(
        "Best over time",
        "At any step. Each dot is the end of a job.",
        chart("The best value over time", 220, (colours) =>
          overTime(progress, experiment, colours),
        ),
      ),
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
 * @param {object} progress
 * @param {object} experiment
 * @param {import("../charts.js").Colours} colours
 */
function overTime({ records, dots, end }, { id, spec }, colours) {
  const [unit, unitName] = timeUnit(end);
  const value = ([, score]) => (spec.mode === "min" ? score : -score);
  const trace = (points) => ({
    x: points.map(([seconds]) => seconds / unit),
    y: points.map(value),
    text: points.map((p) => `#${p[2]} at step ${p[3]}: ${plain(spec.metric)} ${show(value(p))}`),
    customdata: points.map(([, , number]) => `${id}-${number}`),
    hoverinfo: "text",
  });
  // The worst few would flatten all the rest.
  const scores = dots.map(([, score]) => score).sort((a, b) => a - b);
  const worst = Math.max(scores[Math.floor(scores.length * 0.9)] ?? Infinity, records[0][1]);
  const near = dots.filter(([, score]) => score <= worst);
  const last = [Math.max(end, records.at(-1)[0]), ...records.at(-1).slice(1)];
  return {
    data: [
      { ...trace(near), mode: "markers", marker: { color: colours.faint, size: 5 } },
      {
        ...trace([...records, last]),
        mode: "lines",
        line: { color: colours.accent, shape: "hv", width: 2.5 },
      },
    ],
    layout: {
      xaxis: axis(unitName, { rangemode: "tozero" }),
      yaxis: axis(spec.metric, { type: scaleFor([...near, ...records].map(value)) }),
    },
  };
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
      { key: text, disabled: to < 1 || to > pages, onclick: () => place.change({ page: to }) },
      text,
    );
  const compare = `#/experiments/${id}/compare?trials=${ticked}`;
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
