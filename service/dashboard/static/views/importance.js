// How much each parameter matters, and the ranges that may be too narrow.

import { getCached, latestOf, user } from "../api.js";
import { h } from "../dom.js";
import { formatValue, pluralize } from "../format.js";
import { card, empty, footnote, meter, notice, table } from "../parts.js";
import { widenButton } from "../steering.js";
import { MANY_TRIALS } from "../trials.js";
import { getOwn, required } from "../values.js";

/** @import { Experiment, FieldEvent, Importance, Route } from "../../types.js" */

/**
 * @param {Experiment} experiment
 * @param {Route} route
 * @returns {Promise<Importance | undefined>}
 */
export async function load({ id, spec, state, steps, trials }, route) {
  const step = Math.min(parseInt(route.query.get("step") ?? ""), spec.max_steps);
  // It takes a second, so a running search gets it anew only after a twentieth more steps.
  const done = state === "running" ? Math.floor(20 * Math.log(steps + 1)) : steps;
  const path = `/experiments/${id}/importance${step > 0 ? `?step=${step}` : ""}`;
  /** @returns {Promise<Importance>} */
  const read = () => getCached(path, JSON.stringify([state, done, spec]));
  return trials < MANY_TRIALS ? read() : latestOf(route, read);
}

/** @param {number} share */
const percent = (share) => `${(share * 100).toFixed(0)}%`;

/**
 * @param {Importance | undefined} importance
 * @param {Experiment} experiment
 * @param {Route} route
 */
export function render(importance, experiment, route) {
  if (!importance) return card("Importance", null, empty("Estimating…"));
  const { step, trials, shares, ranges, explained, edges, note } = importance;
  const rows = Object.entries(shares)
    .sort(([, a], [, b]) => b - a)
    .map(([name, share]) => {
      const range = required(getOwn(ranges, name)).map(percent).join(" to ");
      return [name, name, percent(share), range, meter(name, share)];
    });
  /** @param {FieldEvent} event */
  const onchange = (event) => route.setQuery({ step: event.target.value });
  const limits = { type: "number", min: 1, max: experiment.spec.max_steps };
  const input = h("input", { ...limits, value: String(step), onchange });
  const canChange = experiment.state !== "cancelled" && !user()?.read_only;
  return card(
    "Importance",
    [`From ${pluralize(trials, "configuration")}`, h("label.picker", "up to step", input)],
    edges.map((edge) =>
      notice(
        "info",
        `${edge.trials} of the best ${edge.of} lie at the ${edge.side} end of ${edge.parameter}, `,
        `${formatValue(edge.bound)}. `,
        canChange && edge.wider !== null && widenButton(edge, experiment, route),
      ),
    ),
    note
      ? empty("Too little to tell", `${note[0].toUpperCase()}${note.slice(1)}.`)
      : [
          h(".bars", table("Importance", ["Parameter", "Share", "Range", "Of all"], rows)),
          footnote(
            `Shares of the variation of ${experiment.spec.metric} over the whole space. The ` +
              `parameters explain ${percent(explained)} of it. The range is what parts of the trials give.`,
          ),
        ],
  );
}
