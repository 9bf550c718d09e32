// Which worker ran what, and when it idled.

import { get } from "../api.js";
import { chart, escapeLabel } from "../charts.js";
import { formatCount, formatDuration } from "../format.js";
import { card, empty } from "../parts.js";
import { last } from "../values.js";

/** @import { Experiment, Figure, Theme, TimelineJob } from "../../types.js" */

/**
 * One worker's jobs, and the seconds that they took.
 * @typedef {{worker: string, jobs: TimelineJob[], start: number, end: number, busy: number}} Lane
 */

const MAX_WORKERS = 64;

export const hasCharts = true;

/**
 * Fetch the jobs of one experiment, or else of the latest experiments, oldest first.
 * @param {Experiment} [experiment]
 * @returns {Promise<TimelineJob[]>}
 */
export const load = (experiment) =>
  get(`/dashboard/jobs${experiment ? `?experiment=${experiment.id}` : ""}`);

/**
 * @param {TimelineJob[]} jobs
 * @param {Experiment} [experiment]
 */
export function render(jobs, experiment) {
  if (!jobs.length) return card("Timeline", null, empty("Nothing has run yet"));
  const lanes = [...Map.groupBy(jobs, (job) => job.worker)]
    .map(([worker, jobs]) => {
      const [start, end] = [jobs[0].start, last(jobs).start + last(jobs).seconds];
      return { worker, jobs, start, end, busy: sum(jobs.map((job) => job.seconds)) };
    })
    .sort((a, b) => a.end - b.end)
    .slice(-MAX_WORKERS)
    .sort((a, b) => a.start - b.start || a.worker.localeCompare(b.worker));
  const shown = lanes.flatMap((lane) => lane.jobs);
  const idle = idleness(sum(lanes.map((l) => l.busy)), sum(lanes.map((l) => l.end - l.start)));
  return card(
    "Timeline",
    `The latest ${formatCount(shown.length)} jobs, of ${MAX_WORKERS} workers at most. ` +
      `From their first job to their last, workers were ${idle}.`,
    chart("Jobs by worker over time", 170 + 36 * lanes.length, (theme) =>
      bars(lanes, experiment, theme),
    ),
  );
}

/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/**
 * @param {number} busy
 * @param {number} span
 */
const idleness = (busy, span) =>
  `${span ? Math.max(0, Math.round(100 - (100 * busy) / span)) : 0}% idle`;

/**
 * Write a Unix time as the local time, which is how Plotly takes one.
 * @param {number} seconds
 */
function localTime(seconds) {
  const offset = 60 * new Date(1000 * seconds).getTimezoneOffset();
  return new Date(1000 * (seconds - offset)).toISOString().slice(0, -1);
}

/**
 * Draw a bar for each job, coloured by outcome within one experiment and otherwise by experiment.
 * @param {Lane[]} lanes
 * @param {Experiment | undefined} experiment
 * @param {Theme} theme
 * @returns {Figure}
 */
function bars(lanes, experiment, theme) {
  const jobs = lanes.flatMap(({ jobs }, lane) => jobs.map((job) => ({ ...job, lane })));
  const groups = Map.groupBy(jobs, (job) =>
    experiment ? (job.outcome ?? "running") : job.experiment,
  );
  /** @type {Record<string, string | undefined>} */
  const byOutcome = {
    reached: theme.accent,
    completed: theme.good,
    running: theme.series[3],
    interrupted: theme.warn,
    stopped: theme.muted,
    diverged: theme.series[4],
    lost: theme.series[5],
  };
  const bar = { type: "bar", orientation: "h", width: 0.7, textposition: "none" };
  const idle = {
    ...bar,
    name: "idle",
    y: [...lanes.keys()],
    base: lanes.map(({ start }) => localTime(start)),
    x: lanes.map(({ start, end }) => 1000 * (end - start)),
    marker: { color: theme.line },
    hoverinfo: "skip",
  };
  const work = [...groups].map(([name, group], at) => ({
    ...bar,
    name: experiment ? name.replace("reached", "reached its stop") : escapeLabel(group[0].name, 30),
    y: group.map((job) => job.lane),
    base: group.map((job) => localTime(job.start)),
    x: group.map((job) => 1000 * job.seconds),
    text: group.map(
      ({ trial, start_step, end_step, seconds }) =>
        `#${trial}, step ${start_step} to ${end_step}, ${formatDuration(seconds)}`,
    ),
    customdata: group.map((job) => `${job.experiment}-${job.trial}`),
    hoverinfo: "text",
    marker: {
      color: experiment ? (byOutcome[name] ?? theme.bad) : theme.series[at % theme.series.length],
      line: { color: theme.card, width: jobs.length > 50 ? 0 : 0.5 },
    },
  }));
  const yaxis = {
    tickvals: [...lanes.keys()],
    ticktext: lanes.map(
      ({ worker, busy, start, end }) => `${worker.slice(0, 8)}<br>${idleness(busy, end - start)}`,
    ),
    autorange: "reversed",
    showgrid: false,
  };
  const xaxis = { type: "date" };
  return { data: [idle, ...work], layout: { xaxis, yaxis, barmode: "overlay", showlegend: true } };
}
