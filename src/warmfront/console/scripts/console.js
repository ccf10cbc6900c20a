// The console: polls the server's overview, and switches between it and the playground.

import { call } from "./api.js";
import { conversationsCard } from "../../report/html/scripts/conversations.js";
import { h } from "../../report/html/scripts/dom.js";
import { causesCard, findingsCard } from "../../report/html/scripts/findings.js";
import { headline, tiles } from "../../report/html/scripts/headline.js";
import { activeAlerts, entriesCard, keepWarmCard, pastAlertsCard, recentCard } from "./live_cards.js";
import { choice, prose } from "../../report/html/scripts/parts.js";
import { playground } from "./playground.js";
import { openPlayground } from "./scenario.js";
import { topBar } from "../../report/html/scripts/shell.js";
import { mount, state, update } from "../../report/html/scripts/state.js";
import { amortisationCard, costCard, firstTokenCard, readRatioCard } from "../../report/html/scripts/timeline.js";
import { unpack } from "../../report/html/scripts/unpack.js";
import { emptyState, keyPrompt } from "./welcome.js";
import { capitalised } from "../../report/html/scripts/words.js";

const POLL_MS = 2000;
// A day or a week takes the server longer to sum, and changes less.
const SLOW_POLL_MS = 10_000;
let pollTimer = null;

const TABS = {
  "#overview": ({ overview }) => overview && (overview.empty ? emptyState(overview.source) : dashboard(overview)),
  "#conversations": ({ conversations }) => conversations && conversationsCard(conversations),
  "#playground": playground,
};
const currentTab = () => (location.hash in TABS ? location.hash : "#overview");

async function poll() {
  clearTimeout(pollTimer);
  const { filters } = state;
  const changes = await call("overview", { query: filters }).then(
    (overview) => ({ overview, outage: null }),
    (error) => ({ outage: error.status === 401 ? null : error.message }),
  );
  // The user chose other filters meanwhile, and a newer call is under way.
  if (filters !== state.filters) return;
  update({ ...changes, refiltering: false });
  const isLive = state.overview?.source !== "logs" || state.outage != null;
  clearTimeout(pollTimer);
  if (isLive && !document.hidden && currentTab() === "#overview" && state.keyRequest == null) {
    pollTimer = setTimeout(poll, ["day", "week"].includes(state.overview?.window) ? SLOW_POLL_MS : POLL_MS);
  }
}

function enter() {
  update({});
  poll();
  if (currentTab() === "#playground") openPlayground();
  if (currentTab() === "#conversations" && state.conversations == null) {
    call("conversations").then(
      (packed) => update({ conversations: unpack(packed).conversations }),
      // Only a console over logs has them.
      (error) => error.status === 404 && location.replace("#overview"),
    );
  }
}

function filter(changes) {
  update({ filters: { ...state.filters, ...changes }, openFinding: null, refiltering: true });
  poll();
}

const MISS_SOURCE = {
  misses: () => state.openMisses,
  async load({ id }) {
    state.openMisses = null;
    try {
      const { misses } = await call("misses", { query: { window: state.overview.window, ...state.filters, finding: id } });
      if (state.openFinding === id) update({ openMisses: misses });
    } catch (error) {
      update({ outage: error.message, openFinding: null });
    }
  },
  extra: (miss) =>
    (miss.before ?? miss.after) == null &&
    miss.offset != null &&
    h("p.muted", prose("No prompt text is stored. Start with `--store-excerpts` to see the text before and after.")),
};

function consolePage() {
  const { overview, outage, keyRequest } = state;
  const link = (href, text) => h("a", { href, "aria-current": href === currentTab() ? "page" : null }, text);
  return [
    topBar(
      "console",
      h(
        "nav",
        link("#overview", "Overview"),
        overview?.source === "logs" && !overview.empty && link("#conversations", "Conversations"),
        link("#playground", "Playground"),
      ),
    ),
    h(
      "main",
      { "aria-busy": Boolean(state.refiltering) },
      outage != null && h("p.notice.alarm", { role: "alert" }, outage),
      overview?.problem != null && h("p.notice.alarm", { role: "alert" }, overview.problem),
      keyRequest != null ? keyPrompt(keyRequest, enter) : h("div.stack", { key: currentTab() }, TABS[currentTab()](state)),
    ),
  ];
}

function dashboard(overview) {
  const { totals, source } = overview;
  const hasTraffic = totals.requests > 0;
  return [
    h(
      "div.spread",
      h(
        "div.lede",
        hasTraffic ? headline(totals) : h("h1", "No requests in this period"),
        originLine(source),
      ),
      filterBar(overview),
    ),
    activeAlerts(overview),
    hasTraffic && [
      tiles(totals),
      h("div.columns.wide-first", costCard(overview), causesCard(overview.causes)),
      findingsCard(overview.findings, MISS_SOURCE),
      h("div.trends", readRatioCard(overview), amortisationCard(overview), firstTokenCard(overview)),
    ],
    (overview.cache ?? overview.keep_warm) != null &&
      h("div.columns.wide-first", entriesCard(overview), keepWarmCard(overview.keep_warm)),
    recentCard(overview),
    pastAlertsCard(overview.alerts),
  ];
}

function originLine(source) {
  if (source === "logs") return h("p.muted", "From logs");
  const origin = source === "ledger" ? "the ledger" : `warmfront ${source}`;
  return h("p.muted", h("span.pulse", { class: state.outage ? "stopped" : null }), `${state.outage ? "Last seen" : "Live"} from ${origin}`);
}

function filterBar({ windows, window, models, workspaces, only_workspace: onlyWorkspace, timed }) {
  const names = Object.fromEntries(windows.map((name) => [name, capitalised(name)]));
  return h(
    "div.together.filters",
    selector("model", "All models", models),
    onlyWorkspace == null && selector("workspace", "All workspaces", workspaces),
    timed && choice("Period", names, state.filters.window ?? window, (chosen) => filter({ window: chosen })),
  );
}

function selector(field, everything, known) {
  const chosen = state.filters[field] ?? "";
  // The choice stays on offer even when the period holds none of it.
  const values = [...new Set([...known, chosen])].filter(Boolean);
  return (
    values.length > 0 &&
    h(
      "select",
      { "aria-label": capitalised(field), value: chosen, onchange: (event) => filter({ [field]: event.target.value }) },
      h("option", { value: "" }, everything),
      values.map((value) => h("option", { key: value, value }, value)),
    )
  );
}

state.filters = {};
mount(consolePage);
enter();
addEventListener("hashchange", enter);
document.addEventListener("visibilitychange", () => document.hidden || poll());
