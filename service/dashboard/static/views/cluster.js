// The cluster's nodes, the workers on each, and the experiments that wait for workers.

import { get } from "../api.js";
import { h } from "../dom.js";
import { formatValue } from "../format.js";
import { card, empty, meter, notice, table, trialLink, withCode } from "../parts.js";
import * as timeline from "./timeline.js";

/** @import { Cluster, ClusterNode, TimelineJob } from "../../types.js" */

/** @returns {Promise<[Cluster, TimelineJob[]]>} */
export const load = () => Promise.all([get("/cluster"), timeline.load()]);

/** @param {Awaited<ReturnType<typeof load>>} data */
export function render([{ nodes, waiting, reason }, jobs]) {
  const waiters = waiting.map((w) => [
    ...[w.experiment_id, experimentLink(w.experiment_id, w.name), w.owner, w.priority, w.weight],
    ...[`${w.workers} of ${w.wanted}`, h("span.wraps", withCode(w.reason))],
  ]);
  const names = new Map(jobs.map((job) => [job.experiment, job.name]));
  const body = [
    h(".title", h("h1", "Cluster")),
    reason && notice("warning", reason),
    nodes.length
      ? h(
          ".halves",
          { key: "nodes" },
          nodes.map((each) => nodeCard(each, names)),
        )
      : card("Nodes", null, empty("No nodes")),
    card(
      "Waiting",
      null,
      waiters.length
        ? table(
            "Waiting",
            ["Experiment", "Owner", "Priority", "Weight", "Workers", "Reason"],
            waiters,
          )
        : empty("No experiment is waiting"),
    ),
    timeline.render(jobs),
  ];
  return { title: "Cluster", body };
}

/**
 * @param {string} id
 * @param {string} [text]
 */
const experimentLink = (id, text) => h("a", { href: `#/experiments/${id}` }, text ?? id);

/**
 * Show a node and its workers. `names` maps experiments' ids to their names.
 * @param {ClusterNode} node
 * @param {Map<string, string>} names
 */
function nodeCard({ id, address, holders, ...size }, names) {
  /**
   * @param {"cpus" | "gpus"} kind
   * @param {string} label
   */
  const usage = (kind, label) => {
    const held = holders.reduce((total, holder) => total + holder[kind], 0);
    return h(
      ".usage",
      h("span", label),
      meter(label, held / size[kind]),
      `${formatValue(held, 3)} of ${size[kind]}`,
    );
  };
  const rows = holders.map((holder) => [
    `${holder.worker} ${holder.rank}`,
    experimentLink(holder.experiment_id, names.get(holder.experiment_id)),
    [
      holder.trial_ids.length
        ? holder.trial_ids.slice(0, 4).map((each) => [trialLink(each), " "])
        : "idle",
      holder.trial_ids.length > 4 && `and ${holder.trial_ids.length - 4} more `,
      holder.rank > 0 && `rank ${holder.rank}`,
      holder.is_leaving && " (leaving)",
    ],
    holder.owner,
    holder.cpus,
    holder.gpus ? `${holder.gpus} on GPU ${holder.devices.join(", ")}` : "–",
  ]);
  return card(
    `Node ${id.slice(0, 8)}`,
    address,
    size.cpus > 0 && usage("cpus", "CPUs"),
    size.gpus > 0 && usage("gpus", "GPUs"),
    rows.length
      ? table(`Holders of ${address}`, ["Experiment", "Trial", "Owner", "CPUs", "GPUs"], rows)
      : h("p.muted", "Free"),
  );
}
