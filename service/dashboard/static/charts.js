// Charts, drawn by Plotly in the page's theme.

import { h } from "./dom.js";
import { abbreviate } from "./format.js";
import { isNumber, last } from "./values.js";

/** @import { AxisLayout, ChartClick, ChartElement, Layout, MakeFigure } from "../types.js" */
/** @import { Theme } from "../types.js" */

/** @type {Promise<boolean> | undefined} */
let loading;
/** @type {number | undefined} */
let clickTimer;
/** @type {Set<ChartElement>} */
const drawn = new Set();
const CONFIG = { responsive: true, displayModeBar: false, showTips: false };

/**
 * Make a chart's element. A click on a point whose `customdata` is a trial's id opens that trial.
 * @param {string} label
 * @param {number} height
 * @param {MakeFigure} figure
 */
export const chart = (label, height, figure) =>
  h(".chart", {
    key: label,
    role: "img",
    "aria-label": label,
    style: `height: ${height}px`,
    /** @type {MakeFigure} */
    figure: (theme) => ({ ...figure(theme), height }),
  });

/**
 * Shorten a label and escape it, since Plotly interprets tags in labels.
 * @param {string} text
 * @param {number} [maxLength]
 */
export const escapeLabel = (text, maxLength = 60) =>
  abbreviate([text], maxLength)[0].replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);

/**
 * Return the minimum and the maximum, even of more values than a call can take.
 * @param {number[]} values
 */
export const extent = (values) => [
  values.reduce((a, b) => Math.min(a, b), Infinity),
  values.reduce((a, b) => Math.max(a, b), -Infinity),
];

/**
 * Choose a log scale if the values span orders of magnitude, and otherwise a linear one.
 * @param {unknown[]} values
 */
export function scaleFor(values) {
  const finite = values
    .filter(isNumber)
    .filter(Number.isFinite)
    .sort((a, b) => a - b);
  return finite[0] > 0 && last(finite) / finite[0] > 30 ? "log" : "linear";
}

/**
 * @param {string} text
 * @param {AxisLayout} [options]
 * @returns {AxisLayout}
 */
export const axis = (text, options) => ({
  title: { text: escapeLabel(text), standoff: 8 },
  ...options,
});

/**
 * Load Plotly, and report whether that worked. It blocks the page for a second, so it is loaded on
 * demand.
 * @returns {Promise<boolean>}
 */
export const loadPlotly = () =>
  (loading ??= new Promise((resolve) => {
    const onerror = () => ((loading = undefined), resolve(false));
    document.head.append(
      h("script", { src: "assets/plotly.js", onload: () => resolve(true), onerror }),
    );
  }));

export const isPlotlyLoaded = () => "Plotly" in window;

/** Update every chart on the page, and free those that have left it. */
export async function drawCharts() {
  if (document.querySelector(".chart") && !(await loadPlotly())) return;
  for (const node of drawn) {
    if (!node.isConnected && drawn.delete(node)) Plotly.purge(node);
  }
  const theme = readTheme();
  const nodes = /** @type {NodeListOf<ChartElement>} */ (document.querySelectorAll(".chart"));
  for (const node of nodes) {
    const { data, layout, brush, height } = node.figure(theme);
    Object.assign(node, { brush, address: location.hash }).style.height = `${height}px`;
    const whole = { data, layout: themed({ ...layout, height }, theme) };
    const text = JSON.stringify(whole);
    if (node.shown === text) continue;
    node.shown = text;
    Plotly.react(node, { ...whole, config: CONFIG });
    if (drawn.has(node)) continue;
    drawn.add(node);
    node.on("plotly_click", openTrial);
    node.on("plotly_doubleclick", () => clearTimeout(clickTimer));
    node.on("plotly_selected", (selected) => {
      if (!selected?.range) return;
      Plotly.relayout(node, { selections: [] });
      // The filter box is not updated while it has the focus.
      if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
      node.brush?.(selected.range);
    });
  }
}

/** @param {ChartClick} click */
function openTrial({ points: [point] }) {
  clearTimeout(clickTimer);
  // Wait, as this may be the first half of a double click, which resets the zoom.
  if (point?.customdata)
    clickTimer = setTimeout(() => (location.hash = `#/trials/${point.customdata}`), 300);
}

/**
 * Read the theme's colours and font from the style sheet.
 * @returns {Theme}
 */
export function readTheme() {
  const style = getComputedStyle(document.documentElement);
  /** @param {string} name */
  const read = (name) => style.getPropertyValue(`--${name}`).trim();
  return {
    text: read("text"),
    muted: read("muted"),
    line: read("line"),
    faint: read("faint"),
    card: read("card"),
    accent: read("accent"),
    good: read("good"),
    warn: read("warn"),
    bad: read("bad"),
    font: read("font"),
    series: read("series").split(/\s+/),
    ramp: read("ramp").split(/\s+/),
  };
}

/**
 * Fill in a layout's defaults from the theme.
 * @param {Layout} layout
 * @param {Theme} theme
 * @returns {Layout}
 */
function themed(layout, theme) {
  const lines = { gridcolor: theme.line, zeroline: false, automargin: true, exponentformat: "e" };
  /** @param {AxisLayout} [axis] */
  const ticks = ({ type } = {}) => (type === "log" ? { minorloglabels: "complete" } : {});
  const axes = [layout.xaxis, layout.yaxis].map((each) => [each?.title?.text, each?.type]);
  return {
    // Plotly keeps the user's zoom for as long as the revision stays the same.
    uirevision: JSON.stringify([location.hash.split("?")[0], axes, layout.meta]),
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: theme.font, size: 12, color: theme.muted },
    margin: { l: 16, r: 16, t: 12, b: 16 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: {
      bgcolor: theme.card,
      bordercolor: theme.faint,
      font: { color: theme.text },
    },
    ...layout,
    xaxis: { ...lines, ...ticks(layout.xaxis), ...layout.xaxis },
    yaxis: { ...lines, ...ticks(layout.yaxis), ...layout.yaxis },
  };
}
