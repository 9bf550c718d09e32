// One experiment: its heading, its controls, and the tab that is open.

import { Refusal, get, getText, request, user } from "../api.js";
import { h } from "../dom.js";
import { count, date, duration, show, used } from "../format.js";
import { ask, badge, card, isLive, meter, notice, tile, timeLeft, trialLink } from "../parts.js";
import * as compare from "./compare.js";
import * as curves from "./curves.js";
import * as family from "./family.js";
import * as front from "./front.js";
import * as leaderboard from "./leaderboard.js";
import * as league from "./league.js";
import * as parameters from "./parameters.js";
import * as timeline from "./timeline.js";

const spec = {
  load: ({ id }) => getText(`/dashboard/experiments/${id}/spec`),
  render: (text, { id }) =>
    card(
      "The spec",
      h("a.button", { href: `#/new?like=${id}` }, "Start another like it"),
      h("pre", { tabindex: 0 }, text),
    ),
};
const TABS = new Map(
  Object.entries({
    leaderboard,
    front,
    league,
    curves,
    parameters,
    compare,
    family,
    timeline,
    spec,
  }),
);
const LIMITS = {
  trials: "Trials",
  steps: "Steps",
  time: "Time, in seconds or as in 2h",
  cost: "Cost",
  concurrent: "Trials at once",
};

/** @param {import("../app.js").Place} place */
export async function load(place) {
  const [id, tab = "leaderboard"] = place.parts;
  if (!TABS.has(tab)) throw new Refusal({ status: 404, detail: "There is no such page" });
  const experiment = await get(`/dashboard/experiments/${id}`);
  return { experiment, tab, data: await TABS.get(tab).load(experiment, place) };
}

/**
 * @param {{experiment: object, tab: string, data: any}} loaded
 * @param {import("../app.js").Place} place
 */
export function render({ experiment, tab, data }, place) {
  const { id, name, state, reason, spec, owner } = experiment;
  const about = [id, spec.scheduler.name, `by ${owner}`, date(experiment.created_at)].join(" · ");
  const body = [
    h(
      ".title",
      { key: "title" },
      h("", h("h1", name, " ", badge(state)), h("p.muted", about)),
      !user().read_only && h(".actions", controls(experiment, place)),
    ),
    h(
      "",
      { key: "notices" },
      place.memory.problem && notice("error", place.memory.problem),
      reason &&
        notice(
          state === "failed" ? "error" : "info",
          reason.includes("\n") ? h("pre", reason) : reason,
        ),
      experiment.packing && h("p.muted", `Packing: ${experiment.packing}`),
      experiment.warnings.map((warning) => notice("warning", warning)),
    ),
    tiles(experiment),
    tabs(experiment, tab, place),
    TABS.get(tab).render(data, experiment, place),
  ];
  return { title: `${name}: ${tab}`, body };
}

/** @param {object} experiment */
function tiles(experiment) {
  const { best, spec, counts, trials, steps, seconds, usage } = experiment;
  const outOf = (limit, format = count) => limit && h("span.muted", ` / ${format(limit)}`);
  const states = Object.entries(counts).filter(([, number]) => number);
  return h(
    ".tiles",
    { key: "tiles" },
    tile(
      `The leader's ${spec.metric}`,
      show(best?.value),
      best ? ["trial ", trialLink(best.trial_id), ` at step ${count(best.step)}`] : "no result",
    ),
    tile(
      "Trials",
      [count(trials), outOf(spec.limits.trials)],
      states.map(([name, number]) => `${count(number)} ${name}`).join(", "),
    ),
    tile(
      "Steps",
      [count(steps), outOf(spec.limits.steps)],
      `${count(spec.max_steps)} in a full training`,
    ),
    tile("Cost", [show(usage.cost, 3), outOf(spec.limits.cost, show)], used(usage)),
    isLive(experiment)
      ? tile("Time left", timeLeft(experiment), [
          meter("Progress", experiment.progress),
          `${duration(seconds)} so far`,
        ])
      : tile("Time", [duration(seconds), outOf(spec.limits.time, duration)], "without pauses"),
  );
}

/** The filter and the ticked trials carry over. @param {object} experiment @param {string} open */
function tabs({ id, spec }, open, { query }) {
  const kept = new URLSearchParams(
    [...query].filter(([key]) => ["filter", "trials", "sort"].includes(key)),
  );
  const links = [...TABS.keys()]
    .filter((tab) => tab !== "family" || spec.scheduler.population)
    .filter((tab) => tab !== "league" || spec.scheduler.name === "league")
    .filter((tab) => tab !== "front" || Object.keys(spec.objectives ?? {}).length > 1)
    .map((tab) =>
      h(
        "a",
        {
          href: `#/experiments/${id}/${tab}${kept.size ? `?${kept}` : ""}`,
          "aria-current": tab === open && "page",
        },
        tab[0].toUpperCase() + tab.slice(1),
      ),
    );
  return h("nav.tabs", { "aria-label": "Views" }, links);
}

/** @param {object} experiment @param {import("../app.js").Place} place */
function controls(experiment, { memory, refresh }) {
  const { id, state } = experiment;
  const send = async (action) => {
    await request("POST", `/experiments/${id}/${action}`);
    await refresh();
  };
  const toggle = () => {
    memory.problem = null;
    send(state === "running" ? "pause" : "resume").catch((error) => {
      memory.problem = error.message;
      refresh();
    });
  };
  const warning = () => h("p", "It ends for good, and cannot be extended. Its results stay.");
  const cancel = () => ask("Cancel this experiment?", warning(), "Cancel it", () => send("cancel"));
  const { scheduler, limits } = experiment.spec;
  const wasLimited = limits.steps || limits.time || limits.cost;
  const isSpent = state === "finished" && scheduler.population && !wasLimited;
  return [
    isLive(experiment) &&
      h("button", { key: "toggle", onclick: toggle }, state === "running" ? "Pause" : "Resume"),
    state !== "cancelled" &&
      !isSpent &&
      h("button", { key: "extend", onclick: () => extend(experiment, refresh) }, "Extend"),
    isLive(experiment) && h("button.danger", { key: "cancel", onclick: cancel }, "Cancel"),
  ];
}

/** @param {object} experiment @param {() => Promise<void>} refresh */
function extend(experiment, refresh) {
  const { id, spec } = experiment;
  const offered = Object.entries(LIMITS).filter(
    ([name]) => name !== "trials" || !spec.scheduler.population,
  );
  const fields = offered.map(([name, label]) =>
    h(
      "label",
      label,
      h("input", { name, value: spec.limits[name] ?? "", placeholder: "no limit" }),
    ),
  );
  const hint = h("p.muted", "Limits are totals, and count what has been used.");
  ask("Extend", [fields, hint], "Apply", async (values) => {
    const limits = Object.fromEntries(
      [...values].map(([name, text]) => [name, text.trim() || null]),
    );
    const amend = async (limits) =>
      (await request("PATCH", `/experiments/${id}`, JSON.stringify({ limits }))).json();
    if (!isLive(await amend(limits)) && !isLive(experiment)) {
      await amend(Object.fromEntries(offered.map(([name]) => [name, spec.limits[name] ?? null])));
      throw new Error("These limits leave it no more work, so the old ones stay.");
    }
    await refresh();
  });
}
