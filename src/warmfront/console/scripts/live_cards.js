// What only a running server knows: live entries, keep-warm and the latest requests.

import { h } from "../../report/html/scripts/dom.js";
import { bytes, count, countdown, duration, largest, moment, plural, second, usd } from "../../report/html/scripts/format.js";
import { TOKEN_KINDS, bar, card, facts, legend, promptTokens, table, usageBar, verdict } from "../../report/html/scripts/parts.js";
import { causeTitle, failureText, lifetime } from "../../report/html/scripts/words.js";

const NO_LIFETIME_S = 365 * 86400;
const byId = ({ id }) => id;

export function entriesCard({ cache, workspaces, source }) {
  if (cache == null) return null;
  const { entries, restarted_s: restarted } = cache;
  // A server lists its own disk, while a gateway learns of a provider's entries only from traffic.
  const unknownBefore = source === "serve" ? null : restarted;
  const columns = [
    { title: "Tokens", class: "number", cell: (entry) => count(entry.tokens) },
    entries.some((entry) => entry.size_bytes != null) && { title: "Size", class: "number", cell: (entry) => bytes(entry.size_bytes) },
    { title: restarted == null ? "Reads" : "Reads since the restart", class: "number", cell: (entry) => count(entry.reads) },
    { title: "Time left", class: "number", cell: (entry) => (entry.ttl_s > NO_LIFETIME_S ? "Until evicted" : [countdown(entry.left_s), h("span.muted", ` of ${lifetime(entry.ttl_s)}`)]) },
    { title: h("span.unseen", "Share of lifetime left"), class: "gauge", cell: (entry) => bar(entry.left_s, entry.ttl_s, "read") },
    entries.some((entry) => entry.tier === "disk") && { title: "Held in", cell: (entry) => entry.tier },
    { title: "Model", cell: (entry) => entry.model },
    workspaces.length > 1 && { title: "Workspace", cell: (entry) => h("code", entry.workspace) },
  ];
  const sizes = [
    `${plural(cache.count, "entry", "entries")}${unknownBefore == null ? "" : " known"}`,
    entries[0]?.tier === "provider" && "at the provider, by its rules",
    cache.memory_bytes != null && `${bytes(cache.memory_bytes)} in memory`,
    cache.disk_bytes > 0 && `${bytes(cache.disk_bytes)} on disk`,
    entries.length < cache.count && `the largest ${count(entries.length)} shown`,
  ];
  return card(
    "entries",
    "Live entries",
    h("span.muted", sizes.filter(Boolean).join(" · ")),
    unknownBefore != null && h("p.notice", `Entries from before the restart at ${second(unknownBefore)} are unknown. Each is listed again when a request uses it.`),
    entries.length > 0 && table("Live entries", columns.filter(Boolean), entries, byId),
    entries.length === 0 && unknownBefore == null && h("p.nothing", "Nothing is cached right now."),
  );
}

export function prefillsCard({ cache }) {
  const row = ({ workspace, done_tokens: done, total_tokens: total }) =>
    h("li", h("div.cause", h("code", workspace), h("b.number", `${count(done)} of ${count(total)} tokens`)), bar(done, total, "written"));
  return cache?.prefills.length > 0 && card("prefills", "Prompts being computed", null, h("ul.causes", cache.prefills.map(row)));
}

export function keepWarmCard(keepWarm) {
  if (keepWarm == null) return null;
  const { saved_usd: saved, spent_usd: spent, net_usd: net } = keepWarm;
  const side = (name, dollars, fill) =>
    h("li", h("div.cause", name, h("b.number", usd(dollars))), bar(dollars, Math.max(saved, spent), fill));
  return card(
    "keep-warm",
    "Keep-warm",
    net < 0 ? verdict("bad", `${usd(-net)} loss`) : verdict(net > 0 ? "good" : "plain", `${usd(net)} profit`),
    h(
      "div.stack",
      h("ul.causes", side("Rewrites avoided", saved, "read"), side("Spent on pings", spent, "paid")),
      facts([
        ["Pings", count(keepWarm.pings)],
        ["Pings that missed", count(keepWarm.missed_pings)],
      ]),
    ),
  );
}

export function recentCard({ recent, window, timed, workspaces }) {
  const most = largest(recent.map(({ usage }) => promptTokens(usage)));
  const columns = [
    timed && { title: "Time", cell: (request) => (window === "hour" ? second : moment)(request.time_s) },
    { title: "Outcome", cell: outcome },
    { title: "Prompt", class: "gauge", cell: (request) => usageBar(request.usage, most) },
    ...TOKEN_KINDS.map(({ name, field }) => ({ title: name, class: "number", cell: (request) => count(request.usage[field]) })),
    { title: "First token", class: "number", cell: (request) => duration(request.first_token_s) },
    { title: "Model", cell: (request) => request.model },
    workspaces.length > 1 && { title: "Workspace", cell: (request) => h("span.clipped", { title: request.workspace }, request.workspace) },
  ];
  return recent.length > 0 && card("recent", "Latest requests", legend(TOKEN_KINDS), table("Latest requests", columns.filter(Boolean), recent, byId));
}

function outcome({ verdict: name, failure, unjudged, cause, ping, usage, by_prediction: predicted }) {
  if (name === "failed") return verdict("bad", `Failed with ${failureText(failure)}`);
  if (name === "miss") return verdict("bad", causeTitle(cause));
  if (ping) return verdict("plain", "Keep-warm ping");
  if (name === "unjudged") return h("span", { title: unjudged }, verdict("plain", "Unjudged"));
  if (name === "hit") return predicted ? verdict("plain", "Predicted hit") : verdict("good", "Hit");
  return verdict("plain", usage.cache_creation_input_tokens > 0 ? "New, first write" : "New, not cached");
}
