// What only a running server knows: alerts, live entries, keep-warm and the latest requests.

import { h } from "./dom.js";
import { bytes, compact, count, duration, largest, moment, plural, second, sum, usd } from "./format.js";
import { TOKEN_KINDS, bar, card, facts, legend, prose, table, usageBar, verdict } from "./parts.js";
import { capitalised, causeTitle, lifetime, spelled } from "./words.js";

const isOpen = (alert) => alert.resolved_s == null;
const alertKey = (alert) => JSON.stringify([alert.time_s, alert.kind, alert.model, alert.workspace]);
const alertTitle = (alert) => capitalised(spelled(alert.kind));

export function openAlerts(alerts) {
  const banner = (alert) =>
    h(
      "div.notice.alarm.alert",
      { key: alertKey(alert) },
      h("div.spread", h("strong", verdict("bad", alertTitle(alert))), h("span.muted", `Since ${moment(alert.time_s)}`)),
      h("p", prose(alert.message)),
    );
  return h("div.stack.alerts", { "aria-live": "polite" }, alerts.filter(isOpen).map(banner));
}

export function pastAlertsCard(alerts) {
  const past = alerts.filter((alert) => !isOpen(alert));
  const columns = [
    { title: "Raised", cell: (alert) => moment(alert.time_s) },
    { title: "Alert", cell: alertTitle },
    { title: "Model", cell: (alert) => alert.model },
    { title: "Cause", cell: (alert) => alert.cause && causeTitle(alert.cause) },
    { title: "Lasted", class: "number", cell: (alert) => duration(alert.resolved_s - alert.time_s) },
  ];
  return past.length > 0 && card("past-alerts", "Resolved alerts", null, table("Resolved alerts", columns, past, alertKey));
}

export function entriesCard(cache, manyWorkspaces) {
  if (cache == null) return null;
  const columns = [
    { title: "Model", cell: (entry) => entry.model },
    manyWorkspaces && { title: "Workspace", cell: (entry) => h("code", entry.workspace) },
    { title: "Held in", cell: (entry) => entry.tier },
    { title: "Tokens", class: "number", cell: (entry) => count(entry.tokens) },
    cache.entries.some((entry) => entry.size_bytes != null) && { title: "Size", class: "number", cell: (entry) => bytes(entry.size_bytes) },
    { title: "Reads", class: "number", cell: (entry) => count(entry.reads) },
    { title: "Time left", class: "number", cell: (entry) => `${duration(Math.max(0, Math.round(entry.left_s)))} of ${lifetime(entry.ttl_s)}` },
    { title: h("span.unseen", "Share of lifetime left"), class: "gauge", cell: (entry) => bar(entry.left_s, entry.ttl_s, "read") },
  ];
  const sizes = [
    plural(cache.count, "entry", "entries"),
    `${compact(cache.tokens)} tokens`,
    cache.memory_bytes != null && `${bytes(cache.memory_bytes)} in memory`,
    cache.disk_bytes > 0 && `${bytes(cache.disk_bytes)} on disk`,
    cache.entries.length < cache.count && `the largest ${count(cache.entries.length)} shown`,
  ];
  return card(
    "entries",
    "Live entries",
    h("span.muted", sizes.filter(Boolean).join(" · ")),
    cache.entries.length === 0
      ? h("p.nothing", "Nothing is cached right now.")
      : table("Live entries", columns.filter(Boolean), cache.entries, (entry) => entry.id),
  );
}

export function keepWarmCard(keepWarm) {
  if (keepWarm == null) return null;
  const net = keepWarm.net_usd ?? 0;
  return card(
    "keep-warm",
    "Keep-warm",
    net < 0 ? verdict("bad", `${usd(-net)} loss`) : verdict(net > 0 ? "good" : "plain", `${usd(net)} profit`),
    facts([
      ["Saved by entries kept alive", usd(keepWarm.saved_usd)],
      ["Spent on pings", usd(keepWarm.spent_usd)],
      ["Pings", count(keepWarm.pings)],
      ["Pings that missed", count(keepWarm.missed_pings)],
    ]),
  );
}

export function recentCard(recent) {
  const most = largest(recent.map(({ usage }) => sum(TOKEN_KINDS.map(({ field }) => usage[field]))));
  const columns = [
    { title: "Time", cell: (request) => h("span", { title: moment(request.time_s) }, second(request.time_s)) },
    { title: "Outcome", cell: outcome },
    { title: "Prompt", class: "gauge", cell: (request) => usageBar(request.usage, most) },
    ...TOKEN_KINDS.map(({ name, field }) => ({ title: name, class: "number", cell: (request) => count(request.usage[field]) })),
    { title: "First token", class: "number", cell: (request) => duration(request.first_token_s) },
    { title: "Model", cell: (request) => request.model },
  ];
  // A row is known by its time, so that text selected in it stays with it as newer rows arrive.
  const keyOf = (request) => request.time_s;
  return recent.length > 0 && card("recent", "Latest requests", legend(TOKEN_KINDS), table("Latest requests", columns, recent, keyOf));
}

function outcome({ status, cause, ping, usage }) {
  if (status >= 400) return verdict("plain", `Error ${status}`);
  if (cause != null) return verdict("bad", causeTitle(cause));
  if (ping) return verdict("plain", "Keep-warm ping");
  if (usage.cache_read_input_tokens > 0) return verdict("good", "Hit");
  return verdict("plain", usage.cache_creation_input_tokens > 0 ? "First write" : "Not cached");
}
