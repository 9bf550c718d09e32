// An experiment's trials as rows: their columns, and sorting and sampling them.

import { get, getCached } from "./api.js";
import { h } from "./dom.js";
import { filtered } from "./filter.js";
import { formatCount, formatValue, pluralize } from "./format.js";
import { asNumber, getOwn, isNumber } from "./values.js";

/** @import { Column, Distribution, EncodedRow, Experiment } from "../types.js" */
/** @import { Route, Row, Spec, TrialTable } from "../types.js" */

/** From this size, a view is drawn without waiting for its slow parts. */
export const MANY_TRIALS = 500;

/**
 * Return a cache key that changes whenever a trial may have changed.
 * @param {Experiment} experiment
 */
export const versionOf = ({ state, steps, counts, best, spec }) =>
  JSON.stringify([state, steps, counts, best?.metrics, spec]);

/**
 * Return whether the leaderboard ranks means of several trials.
 * @param {Spec} spec
 */
export const hasMeans = ({ repeats = 1, finals }) => repeats > 1 || Boolean(finals);

/**
 * @param {Experiment} experiment
 * @returns {Promise<TrialTable>}
 */
export function loadTrialTable(experiment) {
  // A running trial's seconds go on between its steps.
  const tick = experiment.counts.running && Math.floor(Date.now() / 3000);
  const path = `/dashboard/experiments/${experiment.id}/table`;
  return getCached(path, versionOf(experiment) + tick, async () =>
    decodeTable(experiment, await get(path)),
  );
}

/**
 * Build the rows and columns. A constant that all trials share gets no column.
 * @param {Experiment} experiment
 * @param {EncodedRow[]} table
 * @returns {TrialTable}
 */
function decodeTable({ id, spec }, table) {
  const [names, metrics] = [new Set(Object.keys(spec.space)), new Set([spec.metric])];
  const rows = table.map(([fields, params, reported]) => {
    const [rank, mean, breach, number, state, step, seconds, origin, parent, start] = fields;
    for (const name in params) names.add(name);
    for (const name in reported) metrics.add(name);
    return {
      id: `${id}-${number}`,
      rank,
      mean,
      breach,
      number,
      state,
      step,
      seconds,
      origin,
      parent,
      start,
      value: getOwn(reported, spec.metric),
      params,
      metrics: reported,
    };
  });
  /**
   * @param {keyof Row} key
   * @param {string} [name]
   * @returns {Column}
   */
  const field = (key, name = key) => ({ key, name, of: (row) => row[key] ?? undefined });
  /**
   * @param {"params" | "metrics"} part
   * @returns {(name: string) => TrialTable["params"][number]}
   */
  const inside = (part) => (name) => ({
    key: `${part}.${name}`,
    name,
    of: (row) => getOwn(row[part], name),
  });
  const params = [...names].map(inside("params")).filter(({ name, of }) => {
    const first = rows.length && formatValue(of(rows[0]), 17);
    return (
      distributionOf(spec, name)?.type || rows.some((row) => formatValue(of(row), 17) !== first)
    );
  });
  /** @type {Column} */
  const feasibility = {
    key: "feasible",
    name: "feasible",
    of: (row) => (row.breach ? false : row.rank ? true : undefined),
  };
  const columns = [
    ...[field("rank"), field("number", "trial"), field("state"), field("step")],
    ...(spec.constraints ? [feasibility] : []),
    ...(hasMeans(spec) ? [field("mean")] : []),
    ...[field("value", spec.metric), ...params, ...[...metrics].slice(1).map(inside("metrics"))],
    field("seconds"),
  ];
  return { rows, columns, params, metrics: [...metrics] };
}

/**
 * Return a parameter's entry in the search space, unless it is a plain constant.
 * @param {Spec} spec
 * @param {string} name
 * @returns {Distribution | undefined}
 */
export function distributionOf({ space }, name) {
  const entry = getOwn(space, name);
  return typeof entry === "object" && entry !== null ? entry : undefined;
}

/**
 * Order numbers by size, and then other values by their text.
 * @param {unknown} one
 * @param {unknown} other
 */
function compare(one, other) {
  if (isNumber(one) && isNumber(other)) return Number(one > other) - Number(one < other);
  return (
    Number(isNumber(other)) - Number(isNumber(one)) ||
    formatValue(one).localeCompare(formatValue(other))
  );
}

/**
 * Sort the rows by a column. Rows with no value, or with NaN, go last.
 * @param {Row[]} rows
 * @param {Column} column
 * @param {boolean} isDescending
 */
export function sorted(rows, { of }, isDescending) {
  /** @param {Row} row */
  const key = (row) => asNumber(of(row)) ?? of(row);
  const { known = [], unknown = [] } = Object.groupBy(rows, (row) =>
    key(row) === undefined || Number.isNaN(key(row)) ? "unknown" : "known",
  );
  return [...known.sort((a, b) => (isDescending ? -1 : 1) * compare(key(a), key(b))), ...unknown];
}

/**
 * Thin the rows to about `limit`: half are the best, and half an even sample of the rest.
 * @param {Row[]} rows
 * @param {number} limit
 */
export function sample(rows, limit) {
  const stride = Math.ceil((rows.length - limit / 2) / (limit / 2));
  return rows.length <= limit ? rows : rows.filter((_, at) => at < limit / 2 || at % stride === 0);
}

/**
 * Return the numbers of the trials that are ticked.
 * @param {Route} route
 */
export const selectedTrials = (route) =>
  (route.query.get("trials")?.split(",") ?? []).filter((n) => /^\d{1,9}$/.test(n)).map(Number);

/**
 * Return the rows that pass the address's filter, and the box that edits it.
 * @param {Route} route
 * @param {TrialTable} trialTable
 */
export function withFilter(route, trialTable) {
  const value = route.query.get("filter") ?? "";
  const { rows, problem } = filtered(trialTable, value);
  const input = h("input", {
    type: "search",
    value,
    "aria-label": "Filter trials",
    "aria-keyshortcuts": "/",
    placeholder: "Filter, as in: step >= 9 state = completed",
    spellcheck: "false",
    oninput: (event) => route.setQuery({ filter: event.target.value, page: null }),
  });
  const total = pluralize(trialTable.rows.length, "trial");
  const countText = value ? `${formatCount(rows.length)} of ${total}` : total;
  const status = h(problem ? "span.bad" : "span", { role: "status" }, problem ?? countText);
  return { rows, box: h(".filter", status, input) };
}
