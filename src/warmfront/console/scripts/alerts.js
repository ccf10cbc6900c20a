// What is wrong right now, what has just been put right, and what was wrong before.

import { h } from "../../report/html/scripts/dom.js";
import { whatMissed } from "../../report/html/scripts/findings.js";
import { count, duration, largest, moment, plural, second, sum, usd } from "../../report/html/scripts/format.js";
import { fixLine } from "../../report/html/scripts/miss.js";
import { card, table, verdict } from "../../report/html/scripts/parts.js";
import { update } from "../../report/html/scripts/state.js";
import { failureText } from "../../report/html/scripts/words.js";
import { viewLink } from "./view.js";

const MOST_PAST_ALERTS = 50;
const MOST_NAMED_WORKSPACES = 20;
const RESOLVED_STAYS_S = 900;
const FAILING_STREAK = 3;
const WAIT_SHOWN_S = 2;
const WAIT_ALARMING_S = 60;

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
    waitingBanner(overview),
    [...active].sort(dearestFirst).map(([key, alike]) => alertBanner(key, alike, overview)),
    [...Map.groupBy(alerts.filter(isFreshlyOver), faultOf)].map(([key, alike]) => resolvedBanner(key, alike)),
  );
}

/** An outage that has just begun is too small a part of the period to show in its totals. */
function failingBanner({ failing, totals }) {
  if (failing.length === 0 || (failing.length < FAILING_STREAK && totals.failed_requests < totals.requests)) return null;
  const kinds = [...new Set(failing)].map(failureText);
  return h("div.notice.alarm.failing", h("strong", verdict("bad", `The latest ${plural(failing.length, "request")} failed`)), ` with ${kinds.join(", and ")}.`);
}

/** A request that is never answered never reaches the ledger. */
function waitingBanner({ waiting }) {
  if (waiting == null || waiting.longest_s < WAIT_SHOWN_S) return null;
  const isLong = waiting.longest_s >= WAIT_ALARMING_S;
  const text = `${plural(waiting.count, "request is", "requests are")} waiting for the upstream`;
  return h(
    "div.notice.waiting",
    { class: isLong ? "alarm" : null, "aria-live": "off" },
    h("strong", verdict(isLong ? "bad" : "plain", text)),
    `, the oldest for ${duration(Math.round(waiting.longest_s))}.`,
  );
}

const lossOf = (alike, field) => sum(alike.map((alert) => alert[field]));
const dearestFirst = ([, a], [, b]) => lossOf(b, "lost_usd") - lossOf(a, "lost_usd") || lossOf(b, "lost_tokens") - lossOf(a, "lost_tokens");

function costLine(alike, findings) {
  const [dollars, tokens, misses] = ["lost_usd", "lost_tokens", "misses"].map((field) => lossOf(alike, field));
  const finding = findings.find(({ id }) => alike.some((alert) => alert.finding === id));
  const loss = dollars > 0 ? `${usd(dollars)} (${count(tokens)} tokens)` : `${count(tokens)} tokens`;
  return h(
    "p.together.cost",
    misses > 0 && h("strong", `${loss} lost so far in ${plural(misses, "miss", "misses")}.`),
    finding && h("a", { href: viewLink({ finding: finding.id }), onclick: () => update({ findingToShow: finding.id }) }, "See the finding"),
  );
}

function alertBanner(key, alike, { workspaces, findings, now_s: now }) {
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
    costLine(alike, findings),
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
    { title: "Lost", class: "number", cell: (alert) => usd(alert.lost_usd) },
    { title: "Model", cell: (alert) => alert.model },
    { title: "Workspace", cell: (alert) => alert.workspace },
  ];
  return past.length > 0 && card("past-alerts", "Earlier alerts", null, table("Earlier alerts", columns, past, ({ id }) => id));
}
