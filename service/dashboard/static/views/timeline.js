// Which worker ran what, and when it idled.

import { get } from "../api.js";
import { axis, chart, plain } from "../charts.js";
import { count, date, duration, timeUnit } from "../format.js";
import { card, empty } from "../parts.js";

const MOST_WORKERS = 64;

/** @param {{id: string}} [experiment] Without one, those of the latest experiments. */
export const load = (experiment) =>
  get(`/dashboard/jobs${experiment ? `?experiment=${experiment.id}` : ""}`);

/** @param {object[]} jobs Oldest first. @param {object} [experiment] */
export function render(jobs, experiment) {
  if (!jobs.length) return card("Timeline", null, empty("Nothing has run yet"));
  const lanes = [...Map.groupBy(jobs, (job) => job.worker)]
    .map(([worker, own]) => {
      const [start, end] = [own[0].start, own.at(-1).start + own.at(-1).seconds];
      return { worker, own, start, end, busy: sum(own.map((job) => job.seconds)) };
    })
    .sort((a, b) => a.end - b.end)
    .slice(-MOST_WORKERS)
    .sort((a, b) => a.start - b.start || a.worker.localeCompare(b.worker));
  const shown = lanes.flatMap((lane) => lane.own);
  const idle = idleness(sum(lanes.map((l) => l.busy)), sum(lanes.map((l) => l.end - l.start)));
  return card(
    "Timeline",
    `The latest ${count(shown.length)} jobs. Between their first and last, workers were ${idle}.`,
    chart("Jobs by worker over time", 110 + 30 * lanes.length, (colours) =>
      bars(lanes, experiment, colours),
    ),
  );
}

/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** @param {number} busy @param {number} span */
const idleness = (busy, span) =>
  `${span ? Math.max(0, Math.round(100 - (100 * busy) / span)) : 0}% idle`;

/** Coloured by outcome within one experiment, and otherwise by experiment. */
function bars(lanes, experiment, colours) {
  const origin = lanes[0].start;
  const [unit, unitName] = timeUnit(Math.max(...lanes.map((lane) => lane.end)) - origin);
  const jobs = lanes.flatMap(({ own }, lane) => own.map((job) => ({ ...job, lane })));
  const groups = Map.groupBy(jobs, (job) =>
    experiment ? (job.outcome ?? "running") : job.experiment,
  );
  const byOutcome = {
    reached: colours.accent,
    completed: colours.good,
    running: colours.series[3],
    interrupted: colours.warn,
  };
  const bar = { type: "bar", orientation: "h", width: 0.7, textposition: "none" };
  const idle = {
    ...bar,
    name: "idle",
    y: [...lanes.keys()],
    base: lanes.map(({ start }) => (start - origin) / unit),
    x: lanes.map(({ start, end }) => (end - start) / unit),
    marker: { color: colours.line },
    hoverinfo: "skip",
  };
  const work = [...groups].map(([name, own], at) => ({
    ...bar,
    name: experiment ? name.replace("reached", "reached its stop") : plain(own[0].name, 30),
    y: own.map((job) => job.lane),
    base: own.map((job) => (job.start - origin) / unit),
    x: own.map((job) => job.seconds / unit),
    text: own.map(
      ({ trial, start_step, end_step, seconds }) =>
        `#${trial}, step ${start_step} to ${end_step}, ${duration(seconds)}`,
    ),
    customdata: own.map((job) => `${job.experiment}-${job.trial}`),
    hoverinfo: "text",
    marker: {
      color: experiment
        ? (byOutcome[name] ?? colours.bad)
        : colours.series[at % colours.series.length],
      line: { color: colours.card, width: jobs.length > 200 ? 0 : 0.5 },
    },
  }));
  const yaxis = {
    tickvals: [...lanes.keys()],
    ticktext: lanes.map(
      ({ worker, busy, start, end }) => `${worker.slice(0, 8)} · ${idleness(busy, end - start)} `,
    ),
    autorange: "reversed",
    showgrid: false,
  };
  const xaxis = axis(`${unitName} since ${date(origin)}`);
  return { data: [idle, ...work], layout: { xaxis, yaxis, barmode: "overlay", showlegend: true } };
}
