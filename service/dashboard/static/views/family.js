// A population's family tree, and the schedule of parameters that trained its winner.

import { getAll, getOnce } from "../api.js";
import { axis, chart, plain, scaleFor } from "../charts.js";
import { h } from "../dom.js";
import { own, show } from "../format.js";
import { card, empty, table, trialLink } from "../parts.js";
import { loadBoard, versionOf } from "../trials.js";

/** @param {object} experiment */
export const load = (experiment) =>
  Promise.all([
    loadBoard(experiment),
    experiment.best
      ? getOnce(`/trials/${experiment.best.trial_id}/lineage`, versionOf(experiment), getAll)
      : [],
  ]);

/** @param {[import("../trials.js").Board, object[]]} data @param {object} experiment */
export function render([board, ancestry], { spec }) {
  if (!spec.scheduler.population)
    return card("Family tree", null, empty("Only PBT and PB2 make clones"));
  if (!ancestry.length) return card("Family tree", null, empty("No results yet"));
  const lanes = lanesOf(board.rows);
  const height = Math.min(Math.max(26 * new Set(lanes.values()).size + 70, 220), 700);
  const { mutate } = spec.scheduler;
  const periods = ancestry.filter((each) => each.end_step > each.start_step);
  const rows = periods.map(({ trial_id, start_step, end_step, params, value }) => [
    ...[trial_id, `${start_step + 1}–${end_step}`, trialLink(trial_id), show(value ?? undefined)],
    ...mutate.map((name) => show(own(params, name))),
  ]);
  return [
    card(
      "Family tree",
      "A clone branches off its parent. The winner's line is coloured.",
      chart("The family tree", height, (colours) => tree(board.rows, lanes, ancestry, colours)),
    ),
    h(
      ".halves",
      { key: "schedules" },
      mutate.map((name) => schedule(name, periods, spec)),
    ),
    card(
      "The winner's schedule",
      null,
      table("The winner's schedule", ["Steps", "Trial", spec.metric, ...mutate], rows),
    ),
  ];
}

/**
 * A clone takes the free lane nearest to its parent's.
 * @param {object[]} rows
 * @returns {Map<number, number>}
 */
function lanesOf(rows) {
  const [lanes, takenUntil] = [new Map(), []];
  for (const row of rows.toSorted((a, b) => a.start - b.start || a.number - b.number)) {
    const away = (lane) => Math.abs(lane - (lanes.get(row.parent) ?? 0));
    const free = [...takenUntil.keys()].filter(
      (lane) => takenUntil[lane] <= row.start && row.parent !== null,
    );
    const lane = free.filter(away).sort((a, b) => away(a) - away(b))[0] ?? takenUntil.length;
    takenUntil[lane] = Math.max(row.step, row.start + 0.5);
    lanes.set(row.number, lane);
  }
  return lanes;
}

/** @param {object[]} rows @param {Map<number, number>} lanes @param {object[]} ancestry */
function tree(rows, lanes, ancestry, colours) {
  const lead = (row, end) => row.start + Math.min(end - row.start, ancestry.at(-1).end_step / 40);
  const branch = (row, end) => {
    const lane = lanes.get(row.number);
    return [
      [row.start, lanes.get(row.parent) ?? lane],
      [lead(row, end), lane],
      [end, lane],
      [null, null],
    ];
  };
  const lines = (points, color, width) => ({
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode: "lines",
    hoverinfo: "skip",
    line: { color, width },
  });
  const byNumber = new Map(rows.map((row) => [row.number, row]));
  const winners = ancestry.filter(({ number }) => byNumber.has(number));
  const inLine = new Set(winners.map(({ number }) => number));
  const colourOf = ({ number, state }) =>
    ["failed", "diverged"].includes(state)
      ? colours.bad
      : inLine.has(number)
        ? colours.accent
        : colours.muted;
  const ends = {
    x: rows.map((row) => row.step),
    y: rows.map((row) => lanes.get(row.number)),
    text: rows.map((row) => (rows.length <= 80 ? `#${row.number}` : "")),
    textposition: "top left",
    textfont: { size: 10 },
    hovertext: rows.map((r) => `#${r.number}, ${r.state}: ${show(r.value)} at step ${r.step}`),
    customdata: rows.map((row) => row.id),
    hoverinfo: "text",
    mode: "markers+text",
    marker: { size: 7, color: rows.map(colourOf) },
  };
  return {
    data: [
      lines(
        rows.flatMap((row) => branch(row, row.step)),
        colours.faint,
        1.5,
      ),
      lines(
        winners.flatMap((each) => branch(byNumber.get(each.number), each.end_step)),
        colours.accent,
        3.5,
      ),
      ends,
    ],
    layout: {
      xaxis: axis("step", { tickformat: ",d" }),
      yaxis: { visible: false, autorange: "reversed" },
    },
  };
}

/** @param {string} name @param {object[]} periods @param {object} spec */
function schedule(name, periods, spec) {
  const entry = own(spec.space, name);
  const values = periods.map(({ params }) => own(params, name));
  const isNumeric = values.every((value) => typeof value === "number");
  const levels = [...new Set(values.map((value) => show(value)))];
  const heights = isNumeric ? values : values.map((value) => levels.indexOf(show(value)));
  const words = { tickvals: [...levels.keys()], ticktext: levels.map((level) => plain(level, 20)) };
  const figure = (colours) => ({
    data: [
      {
        x: periods.flatMap((each) => [each.start_step, each.end_step]),
        y: heights.flatMap((height) => [height, height]),
        mode: "lines",
        hoverinfo: "x+y",
        line: { color: colours.accent, width: 2.5 },
      },
    ],
    layout: {
      xaxis: axis("step", { tickformat: ",d" }),
      yaxis: isNumeric ? { type: entry?.log ? scaleFor(values) : "linear" } : words,
    },
  });
  return card(`The winner's ${name}`, null, chart(`The winner's ${name} by step`, 190, figure));
}
