// Components that several views use.

import { h } from "./dom.js";
import { formatDuration } from "./format.js";

/** @import { Child, Experiment } from "../types.js" */

/** @param {string} state */
export const badge = (state) => h("span.badge", { "data-state": state }, state);

/**
 * @param {string} title
 * @param {Child} aside
 * @param {...Child} body
 */
export const card = (title, aside, ...body) =>
  h("section.card", { key: title }, h("header", h("h2", title), h(".aside", aside)), body);

/**
 * @param {string} headline
 * @param {...Child} more
 */
export const empty = (headline, ...more) =>
  h(".empty", h("strong", headline), h("p", more.map(withCode)));

/**
 * Show what a message has in backticks as code.
 * @param {Child} text
 * @returns {Child}
 */
export const withCode = (text) =>
  typeof text === "string"
    ? text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? h("code", part) : part))
    : text;

/**
 * Make a line that says what a view leaves out, unless the text is false.
 * @param {string | false} text
 */
export const footnote = (text) => text && h("p.footnote", withCode(text));

/**
 * @param {"error" | "warning" | "info"} kind
 * @param {...Child} text
 */
export const notice = (kind, ...text) => h(`p.notice.${kind}`, text.map(withCode));

/**
 * @param {string} label
 * @param {Child} value
 * @param {Child} [detail]
 */
export const tile = (label, value, detail) =>
  h(".tile", h("span.label", label), h("span.value", value), h("span.detail", detail));

/**
 * Make a progress bar for a share from 0 to 1.
 * @param {string} label
 * @param {number} share
 */
export const meter = (label, share) =>
  h(
    ".meter",
    { role: "progressbar", "aria-label": label, "aria-valuenow": Math.round(share * 100) },
    h("", { style: `width: ${(Math.min(share, 1) * 100).toFixed(1)}%` }),
  );

/**
 * Make a table. The first item of each row is its key, and is not shown.
 * @param {string} label
 * @param {Child[]} head
 * @param {Child[][]} rows
 */
export const table = (label, head, rows) =>
  scroller(
    label,
    h(
      "thead",
      h(
        "tr",
        head.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    h(
      "tbody",
      rows.map(([key, ...cells]) =>
        h(
          "tr",
          { key },
          cells.map((c) => h("td", c)),
        ),
      ),
    ),
  );

/**
 * Make a table that scrolls sideways, by keyboard too.
 * @param {string} label
 * @param {...Child} parts
 */
export const scroller = (label, ...parts) =>
  h(".scroller", { tabindex: 0, role: "region", "aria-label": label }, h("table", parts));

/**
 * @param {string} label
 * @param {string[]} options
 * @param {string} value
 * @param {(value: string) => void} choose
 */
export const picker = (label, options, value, choose) =>
  h(
    "label.picker",
    label,
    h(
      "select",
      { value, "aria-label": label, onchange: (event) => choose(event.target.value) },
      options.map((option) => h("option", { value: option }, option)),
    ),
  );

/**
 * @param {string} id
 * @param {Child} [text]
 */
export const trialLink = (id, text) =>
  h("a", { href: `#/trials/${id}` }, text ?? `#${id.split("-")[1]}`);

/** @param {Pick<Experiment, "state">} experiment */
export const isLive = ({ state }) => ["running", "paused"].includes(state);

/** @param {Experiment} experiment */
export function timeLeft({ state, reason, seconds_left: left }) {
  if (left === null) return state !== "running" ? "–" : reason ? "waiting" : "estimating…";
  return `about ${formatDuration(Math.max(left, 10))}`;
}
