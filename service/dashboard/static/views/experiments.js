// All experiments, newest first.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count, counted, date, show, used } from "../format.js";
import { badge, card, empty, isLive, meter, table, timeLeft } from "../parts.js";

/** @param {import("../app.js").Place} place */
export function load({ query }) {
  const cursor = query.has("from") ? `?cursor=${+query.get("from")}` : "";
  return Promise.all([get(`/dashboard/experiments${cursor}`), get("/spending")]);
}

/** @param {{items: object[], next: string | null}[]} pages Of experiments, and of spending. */
export function render([{ items, next }, spending]) {
  const head = [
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
    ...[owner, owner, count(experiments), show(usage.cost, 3), used(usage)],
  ]);
  const start = h("a.button.primary", { href: "#/new" }, "New experiment");
  const body = [
    h(".title", h("h1", "Experiments"), h(".actions", start)),
    h(
      "section.card.flush",
      items.length
        ? table("Experiments", head, items.map(row))
        : empty(
            "No experiments yet",
            "Start one here, or with ",
            h("code", "rungway run spec.yaml"),
            ".",
          ),
    ),
    next && h("a.button", { href: `#/?from=${next}` }, "Older"),
    owners.length > 0 &&
      card("Spending", null, table("Spending", ["Owner", "Experiments", "Cost", "Used"], owners)),
  ];
  return { title: "Experiments", body };
}

/** @param {object} experiment */
function row(experiment) {
  const { id, name, state, spec, best, trials, counts, reason } = experiment;
  const failures = counts.failed > 0 && h("span.bad", `, ${count(counts.failed)} failed`);
  const limit = spec.limits.trials;
  const tally = `${limit ? `${count(trials)} of ` : ""}${counted(limit ?? trials, "trial")}`;
  return [
    id,
    [h("a.name", { href: `#/experiments/${id}` }, name), h("small", id)],
    [badge(state), reason && h("small.clipped", { title: reason }, reason)],
    [
      isLive(experiment) && meter(`Progress of ${name}`, experiment.progress),
      h("small", tally, failures),
    ],
    timeLeft(experiment),
    [h("strong", show(best?.value)), h("small", spec.metric)],
    show(experiment.usage.cost, 3),
    spec.scheduler.name,
    experiment.owner,
    date(experiment.created_at),
  ];
}
