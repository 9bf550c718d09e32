// All experiments, newest first.

import { get } from "../api.js";
import { h } from "../dom.js";
import { formatCount, formatDate, formatUsage, formatValue, pluralize } from "../format.js";
import { badge, card, empty, isLive, meter, table, timeLeft, withCode } from "../parts.js";
import { tickedExperiments } from "./experiments-compared.js";

/** @import { Experiment, Page, Route, Spending } from "../../types.js" */

/**
 * @param {Route} route
 * @returns {Promise<[Page<Experiment>, Page<Spending>]>}
 */
export function load({ query }) {
  const cursor = query.has("from") ? `?cursor=${Number(query.get("from"))}` : "";
  return Promise.all([get(`/dashboard/experiments${cursor}`), get("/spending")]);
}

/**
 * @param {Awaited<ReturnType<typeof load>>} data
 * @param {Route} route
 */
export function render([{ items, next }, spending], route) {
  const ticked = tickedExperiments(route);
  /** @param {Experiment} experiment */
  const tickable = (experiment) => {
    const [{ id, name }, others] = [experiment, ticked.filter((each) => each !== experiment.id)];
    const checked = others.length < ticked.length;
    const onchange = () => route.setQuery({ ids: (checked ? others : [...others, id]).join() });
    const label = `Choose ${name} (${id})`;
    return [
      id,
      h("input", { type: "checkbox", checked, onchange, "aria-label": label }),
      ...cells(experiment),
    ];
  };
  const href = `#/compare?ids=${ticked.join()}`;
  const compare = ticked.length > 0 && h("a.button", { href }, `Compare ${ticked.length}`);
  const head = [
    h("span.unseen", "Chosen"),
    "Name",
    "State",
    "Progress",
    "Time left",
    "Best",
    "Cost",
    "Method",
    "Owner",
    "Started",
  ];
  const owners = spending.items.map(({ owner, experiments, usage }) => [
    ...[owner, owner, formatCount(experiments), formatValue(usage.cost, 3), formatUsage(usage)],
  ]);
  const start = h("a.button.primary", { href: "#/new" }, "New experiment");
  const body = [
    h(".title", h("h1", "Experiments"), h(".actions", compare, start)),
    h(
      "section.card.flush",
      items.length
        ? table("Experiments", head, items.map(tickable))
        : empty(
            "No experiments yet",
            "Start one here, or with ",
            h("code", "rungway run spec.yaml"),
            ".",
          ),
    ),
    next && h("a.button", { href: `#/?from=${next}&ids=${ticked.join()}` }, "Older"),
    owners.length > 0 &&
      card("Spending", null, table("Spending", ["Owner", "Experiments", "Cost", "Used"], owners)),
  ];
  return { title: "Experiments", body };
}

/** @param {Experiment} experiment */
function cells(experiment) {
  const { id, name, state, spec, best, trials, counts, reason } = experiment;
  const failures = counts.failed > 0 && h("span.bad", `, ${formatCount(counts.failed)} failed`);
  const limit = spec.limits.trials;
  const total = pluralize(limit ?? trials, "trial");
  const countText = limit ? `${formatCount(trials)} of ${total}` : total;
  return [
    [h("a.name", { href: `#/experiments/${id}` }, name), h("small", id)],
    [badge(state), reason && h("small.clipped", { title: reason }, withCode(reason))],
    [
      isLive(experiment) && meter(`Progress of ${name}`, experiment.progress),
      h("small", countText, failures),
    ],
    timeLeft(experiment),
    [
      h("strong", formatValue(best?.value)),
      h(
        "small",
        experiment.no_winner ? "no winner" : `${best?.repeats ? "mean " : ""}${spec.metric}`,
      ),
    ],
    formatValue(experiment.usage.cost, 3),
    spec.scheduler.name,
    experiment.owner,
    formatDate(experiment.created_at),
  ];
}
