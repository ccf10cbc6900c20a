// What is wrong right now, what has just been put right, and what was wrong before.

import { h } from "../../report/html/scripts/dom.js";
import { whatMissed } from "../../report/html/scripts/findings.js";
import { count, duration, largest, moment, plural, second } from "../../report/html/scripts/format.js";
import { fixLine } from "../../report/html/scripts/miss.js";
import { card, table, verdict } from "../../report/html/scripts/parts.js";
import { viewLink } from "./view.js";

const MOST_PAST_ALERTS = 50;
const MOST_NAMED_WORKSPACES = 20;
const RESOLVED_STAYS_S = 900;
const FAILING_STREAK = 3;

const faultOf = ({ kind, cause, path, pattern }) => JSON.stringify([cause ?? kind, path, pattern]);
const distinct = (alerts, field) => [...new Set(alerts.map((alert) => alert[field]))];

export function banners(overview) {
  const { alerts, now_s: now } = overview;
  const active = Map.groupBy(alerts.filter((alert) => alert.active), faultOf);
  const isFreshlyOver = (alert) => alert.resolved_s != null && now - alert.resolved_s < RESOLVED_STAYS_S && !active.has(faultOf(alert));
  return h(
    "div.stack.alerts",
    { "aria-live": "polite" },
    failingBanner(overview),
    [...active].map(([key, alike]) => alertBanner(key, alike, overview)),
    [...Map.groupBy(alerts.filter(isFreshlyOver), faultOf)].map(([key, alike]) => resolvedBanner(key, alike)),
  );
}

/** An outage that has just begun is too small a part of the period to show in its totals. */
function failingBanner({ recent, totals }) {
  const streak = recent.findIndex((request) => !request.failed);
  const failed = recent.slice(0, streak < 0 ? recent.length : streak);
  if (failed.length < FAILING_STREAK && totals.failed_requests < Math.max(1, totals.requests)) return null;
  const statuses = distinct(failed, "status").filter(Boolean);
  return (
    failed.length > 0 &&
    h("div.notice.alarm.failing", h("strong", verdict("bad", `The latest ${plural(failed.length, "request")} failed`)), statuses.length > 0 && ` with status ${statuses.join(", ")}.`)
  );
}

function alertBanner(key, alike, { workspaces, now_s: now }) {
  const [alert, where] = [alike[0], distinct(alike, "workspace").sort()];
  const scope = [
    distinct(alike, "model").join(", "),
    `since ${moment(alike.at(-1).time_s)}`,
    `last seen ${duration(Math.max(1, Math.round(now - largest(distinct(alike, "last_s")))))} ago`,
  ];
  const link = (workspace) => h("a", { href: viewLink({ workspace, finding: null }) }, workspace);
  return h(
    "div.notice.alarm.alert",
    { key },
    // The time moves with each update, and must not be read out each time.
    h("div.spread", h("h2", verdict("bad", alert.symptom)), h("span.muted", { "aria-live": "off" }, scope.join(" · "))),
    h("div.together", alert.cause != null && whatMissed(alert), fixLine(alert.fix)),
    workspaces.length > 1 &&
      h(
        "p.together.where",
        h("span.muted", `In ${plural(where.length, "workspace")}:`),
        where.slice(0, MOST_NAMED_WORKSPACES).map(link),
        where.length > MOST_NAMED_WORKSPACES && `and ${count(where.length - MOST_NAMED_WORKSPACES)} more`,
      ),
  );
}

function resolvedBanner(key, alike) {
  const [alert] = alike;
  return h(
    "div.notice.resolved.together",
    { key: `resolved ${key}` },
    h("strong", verdict("good", `Resolved at ${second(largest(distinct(alike, "resolved_s")))}: the cache is being read again.`)),
    h("span.muted", "It was:"),
    alert.cause == null ? alert.symptom : whatMissed(alert),
  );
}

export function pastAlertsCard(alerts) {
  const past = alerts.filter((alert) => !alert.active).slice(0, MOST_PAST_ALERTS);
  const columns = [
    { title: "Raised", cell: (alert) => moment(alert.time_s) },
    { title: "Ended", cell: (alert) => (alert.resolved_s == null ? verdict("plain", "Not seen since") : verdict("good", "Resolved")) },
    { title: "Lasted", class: "number", cell: (alert) => duration(Math.max(0, Math.round(alert.last_s - alert.time_s))) },
    { title: "Cause", cell: (alert) => (alert.cause == null ? alert.symptom : whatMissed(alert)) },
    { title: "Model", cell: (alert) => alert.model },
    { title: "Workspace", cell: (alert) => alert.workspace },
  ];
  return past.length > 0 && card("past-alerts", "Earlier alerts", null, table("Earlier alerts", columns, past, ({ id }) => id));
}
