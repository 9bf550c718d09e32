// An experiment's trials as rows: their columns, and filtering and sorting them.

import { get, getCached } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatValue, pluralize } from "./format.js";
import { getOwn, isNumber } from "./values.js";

/** @import { Column, Comparison, Distribution, EncodedRow, Experiment } from "../types.js" */
/** @import { Route, Row, Spec, TrialTable } from "../types.js" */

const TERM = /("[^"]*"|[^\s<>=!]+)\s*(<=|>=|!=|=|<|>)\s*("[^"]*"|\S*)|"[^"]*"|\S+/g;
/** @type {Record<string, (order: number) => boolean>} */
const OPERATORS = {
  "=": (order) => order === 0,
  "!=": (order) => order !== 0,
  "<": (order) => order < 0,
  "<=": (order) => order <= 0,
  ">": (order) => order > 0,
  ">=": (order) => order >= 0,
};

/**
 * Return a cache key that changes whenever a trial may have changed.
 * @param {Experiment} experiment
 */
export const versionOf = ({ state, steps, counts, best }) =>
  JSON.stringify([state, steps, counts, best?.metrics]);

/**
 * @param {Experiment} experiment
 * @returns {Promise<TrialTable>}
 */
export const loadTrialTable = (experiment) =>
  getCached(`/dashboard/experiments/${experiment.id}/table`, versionOf(experiment), async (path) =>
    decodeTable(experiment, await get(path)),
  );

/**
 * Build the rows and columns. A constant that all trials share gets no column.
 * @param {Experiment} experiment
 * @param {EncodedRow[]} table
 * @returns {TrialTable}
 */
function decodeTable({ id, spec }, table) {
  const [names, metrics] = [new Set(Object.keys(spec.space)), new Set([spec.metric])];
  const rows = table.map(([fields, params, reported]) => {
    const [rank, mean, number, state, step, seconds, origin, parent, start] = fields;
    for (const name in params) names.add(name);
    for (const name in reported) metrics.add(name);
    return {
      id: `${id}-${number}`,
      rank,
      mean,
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
  const sign = spec.mode === "min" ? 1 : -1;
  /** @type {Column} */
  const meanColumn = {
    key: "mean",
    name: "mean",
    of: (row) => (row.rank ? sign * (row.mean ?? 0) : undefined),
  };
  const columns = [
    ...[field("rank"), field("number", "trial"), field("state"), field("step")],
    ...((spec.repeats ?? 1) > 1 || spec.finals ? [meanColumn] : []),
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
  if (isNumber(one) && isNumber(other)) return one - other;
  return (
    Number(isNumber(other)) - Number(isNumber(one)) ||
    formatValue(one).localeCompare(formatValue(other))
  );
}

/**
 * Keep the rows that match every term, such as `lr < 1e-3`. A bare word may match any cell.
 * @param {TrialTable} trialTable
 * @param {string} text
 * @returns {{rows: Row[], problem?: string}}
 */
export function filtered({ rows, columns }, text) {
  for (const [word, subject, operator, given] of text.matchAll(TERM)) {
    if (!operator) {
      const sought = unquoted(word).toLowerCase();
      /** @param {Row} row */
      const has = (row) =>
        /^#\d+$/.test(word)
          ? `#${row.number}` === word
          : columns.some(({ of }) => formatValue(of(row)).toLowerCase().includes(sought));
      rows = word === "and" ? rows : rows.filter(has);
      continue;
    }
    const name = unquoted(subject);
    const column = findColumn(columns, name);
    if (!column) return { rows, problem: `There is no column named ${name}.` };
    const wanted = unquoted(given.replace(/^=/, ""));
    /** @param {unknown} value */
    const holds = (value) => {
      const isEquality = operator === "=" || operator === "!=";
      if (isEquality && [formatValue(value), formatValue(value, 17)].includes(wanted))
        return operator === "=";
      if (typeof value === "number")
        return OPERATORS[operator](value - Number(wanted.replace("#", "")));
      return operator === "!=";
    };
    if (wanted) rows = rows.filter((row) => holds(column.of(row)));
  }
  return { rows };
}

/** @param {string} text */
const unquoted = (text) => text.replace(/^"(.*)"$/, "$1");

/**
 * @param {Column[]} columns
 * @param {string} name
 */
const findColumn = (columns, name) =>
  columns.find((column) => column.key === name) ?? columns.find((column) => column.name === name);

/**
 * Return the filter with these comparisons in place of the column's earlier ones.
 * @param {TrialTable} trialTable
 * @param {string} text
 * @param {Column} column
 * @param {Comparison[]} comparisons
 */
export function replaceTerms({ columns }, text, column, comparisons) {
  /** @param {string} text */
  const quoted = (text) => (/[\s<>=!]/.test(text) ? `"${text}"` : text);
  const name = findColumn(columns, column.name) === column ? column.name : column.key;
  const others = [...text.matchAll(TERM)].filter(
    ([, subject]) => !subject || findColumn(columns, unquoted(subject)) !== column,
  );
  const terms = comparisons.map(
    ([operator, value]) => `${quoted(name)}${operator}${quoted(value)}`,
  );
  return [...others.map(([whole]) => whole), ...terms].join(" ");
}

/**
 * Sort the rows by a column. Rows with no value go last.
 * @param {Row[]} rows
 * @param {Column} column
 * @param {boolean} isDescending
 */
export function sorted(rows, { of }, isDescending) {
  const [known, unknown] = [true, false].map((is) =>
    rows.filter((r) => (of(r) !== undefined) === is),
  );
  return [...known.sort((a, b) => (isDescending ? -1 : 1) * compare(of(a), of(b))), ...unknown];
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
