// Who is losing the money: the period's totals by workspace, model or conversation.

import { call } from "./api.js";
import { h } from "../../report/html/scripts/dom.js";
import { compact, count, largest, moment, percent, usd } from "../../report/html/scripts/format.js";
import { bar, card, choice, table, verdict } from "../../report/html/scripts/parts.js";
import { state, update } from "../../report/html/scripts/state.js";
import { currentView, goTo, viewFilters, viewLink } from "./view.js";

const GROUPINGS = { workspace: "Workspace", model: "Model", conversation: "Conversation" };
const FIGURES = {
  lost_usd: ["Lost", usd],
  lost_tokens: ["Lost tokens", compact],
  input_cost_usd: ["Input cost", usd],
  read_share: ["Read", percent],
  misses: ["Misses", count],
  failed_requests: ["Failed", (failed) => (failed > 0 ? verdict("bad", count(failed)) : "0")],
  unjudged_requests: ["Unjudged", count],
  requests: ["Requests", count],
};
// Conversations have no stored sums, and are added up from single requests.
const CONVERSATIONS_STAY_MS = 10_000;
let loaded = { asked: null, at: 0 };

function breakdownQuery() {
  const { by, sort } = currentView();
  return { ...viewFilters(), by: Object.hasOwn(GROUPINGS, by) ? by : "workspace", sort: Object.hasOwn(FIGURES, sort) ? sort : "lost_usd" };
}

export async function loadBreakdown(patienceMs) {
  const query = breakdownQuery();
  const asked = JSON.stringify(query);
  if (query.by === "conversation" && asked === loaded.asked && Date.now() - loaded.at < CONVERSATIONS_STAY_MS) return;
  const breakdown = await call("breakdown", { query, patienceMs });
  if (asked !== JSON.stringify(breakdownQuery())) return;
  loaded = { asked, at: Date.now() };
  update({ breakdown: { ...breakdown, ...query } });
}

export function breakdownCard({ source, timed }) {
  if (state.breakdown == null) return null;
  const { by, sort, groups, count: total, latest } = state.breakdown;
  const loss = groups.some((group) => group.lost_usd > 0) ? "lost_usd" : "lost_tokens";
  const most = largest(groups.map((group) => group[loss]));
  const name = ({ key }) => {
    if (by === "conversation") return source === "logs" ? key : h("code", key.slice(0, 8));
    return key ? h("a", { href: viewLink({ [by]: key, finding: null }), title: key }, key) : "(not logged)";
  };
  const figure = ([field, [title, format]]) => ({
    title: h("button.sorter", { onclick: () => goTo({ sort: field }) }, title),
    sorted: field === sort && (field === "read_share" ? "ascending" : "descending"),
    class: "number",
    cell: (group) => format(group[field]),
  });
  const [lost, ...others] = Object.entries(FIGURES).map(figure);
  const columns = [
    { title: GROUPINGS[by], cell: (group) => h("span.clipped", name(group)) },
    by === "conversation" && groups.some((group) => group.workspace) && { title: "Workspace", cell: (group) => h("span.clipped", group.workspace) },
    by === "conversation" && timed && { title: "First seen", cell: (group) => moment(group.first_s) },
    lost,
    { title: h("span.unseen", "Share of the largest loss"), class: "gauge", cell: (group) => bar(group[loss], most, "lost") },
    ...others,
  ];
  const limits = [groups.length < total && `The first ${groups.length} of ${count(total)}.`, latest != null && `From the latest ${count(latest)} exchanges only.`];
  return card(
    "breakdown",
    "Where the waste is",
    choice("Group by", GROUPINGS, by, (chosen) => goTo({ by: chosen })),
    table("Totals by group", columns.filter(Boolean), groups, ({ workspace, key }) => `${workspace} ${key}`),
    limits.some(Boolean) && h("p.muted.small-print", limits.filter(Boolean).join(" ")),
  );
}
