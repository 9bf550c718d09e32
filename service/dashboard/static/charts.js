// Charts, drawn by Plotly in the page's theme.

import { h } from "./dom.js";

/**
 * @typedef {Record<string, any>} Colours The theme's, by name; also `series` and `ramp`.
 * @typedef {(range: {x: number[], y: number[]}) => void} Brush Hears of a box that was dragged.
 * @typedef {(colours: Colours) => {data: object[], layout?: object, brush?: Brush}} Figure
 */

let loading;
let opening;
const drawn = new Set();
const CONFIG = { responsive: true, displayModeBar: false, showTips: false };

/**
 * A point whose `customdata` is a trial's id opens that trial.
 * @param {string} label @param {number} height @param {Figure} figure
 */
export const chart = (label, height, figure) =>
  h(".chart", {
    key: `${label} ${height}`,
    role: "img",
    "aria-label": label,
    style: `height: ${height}px`,
    figure,
  });

/**
 * Plotly reads tags in its labels.
 * @param {string} text
 * @param {number} [most]
 * @returns {string}
 */
export const plain = (text, most = 60) =>
  (text.length > most ? `${text.slice(0, most - 1)}…` : text).replace(
    /[&<>%]/g,
    (letter) => `&#${letter.charCodeAt(0)};`,
  );

/** @param {number[]} values Too many, perhaps, to spread into a call. @returns {number[]} */
export const extent = (values) => [
  values.reduce((a, b) => Math.min(a, b), Infinity),
  values.reduce((a, b) => Math.max(a, b), -Infinity),
];

/** Linear, unless the values span orders of magnitude. @param {number[]} values */
export function scaleFor(values) {
  const finite = values.filter(Number.isFinite).sort((a, b) => a - b);
  return finite[0] > 0 && finite.at(-1) / finite[0] > 30 ? "log" : "linear";
}

/** @param {string} text @param {object} [more] */
export const axis = (text, more) => ({ title: { text: plain(text), standoff: 8 }, ...more });

/** Only once a view needs it, as it blocks the page for a second. @returns {Promise<boolean>} */
const loadPlotly = () =>
  new Promise((resolve) => {
    const [onload, onerror] = [() => resolve(true), () => resolve(false)];
    document.head.append(h("script", { src: "assets/plotly.js", onload, onerror }));
  });

/** Brings every chart on the page up to date, and frees those that have left it. */
export async function drawCharts() {
  if (document.querySelector(".chart") && !(await (loading ??= loadPlotly()))) {
    loading = undefined;
    return;
  }
  for (const node of drawn) {
    if (!node.isConnected && drawn.delete(node)) Plotly.purge(node);
  }
  const colours = themeColours();
  for (const node of document.querySelectorAll(".chart")) {
    const { data, layout, brush } = node.figure(colours);
    node.brush = brush;
    const whole = { data, layout: themed(layout ?? {}, colours) };
    const text = JSON.stringify(whole);
    if (node.shown === text) continue;
    node.shown = text;
    Plotly.react(node, { ...whole, config: CONFIG });
    if (drawn.has(node)) continue;
    drawn.add(node);
    node.on("plotly_click", openTrial);
    node.on("plotly_doubleclick", () => clearTimeout(opening));
    node.on("plotly_selected", (selected) => {
      if (!selected?.range) return;
      Plotly.relayout(node, { selections: [] });
      document.activeElement.blur(); // A box that is being typed in is not updated.
      node.brush(selected.range);
    });
  }
}

/** @param {{points: {customdata?: string}[]}} click */
function openTrial({ points: [point] }) {
  clearTimeout(opening);
  // It may be the first half of a double click, which undoes a zoom.
  if (point?.customdata)
    opening = setTimeout(() => (location.hash = `#/trials/${point.customdata}`), 300);
}

/** @returns {Colours} */
export function themeColours() {
  const style = getComputedStyle(document.documentElement);
  const read = (name) => style.getPropertyValue(`--${name}`).trim();
  const names = ["text", "muted", "line", "faint", "card", "accent", "good", "warn", "bad", "font"];
  return {
    ...Object.fromEntries(names.map((name) => [name, read(name)])),
    series: read("series").split(/\s+/),
    ramp: read("ramp").split(/\s+/),
  };
}

/** @param {object} layout @param {Colours} colours */
function themed(layout, colours) {
  const lines = { gridcolor: colours.line, zeroline: false, automargin: true, exponentformat: "e" };
  const ticks = ({ type } = {}) => (type === "log" ? { minorloglabels: "complete" } : {});
  return {
    // The same revision keeps a zoom through updates.
    uirevision: `${location.hash} ${layout.xaxis?.title?.text}`,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: colours.font, size: 12, color: colours.muted },
    margin: { l: 16, r: 16, t: 12, b: 16 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: {
      bgcolor: colours.card,
      bordercolor: colours.faint,
      font: { color: colours.text },
    },
    ...layout,
    xaxis: { ...lines, ...ticks(layout.xaxis), ...layout.xaxis },
    yaxis: { ...lines, ...ticks(layout.yaxis), ...layout.yaxis },
  };
}
