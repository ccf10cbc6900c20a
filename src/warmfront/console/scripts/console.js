// The console: polls the server's overview, and switches between it and the playground.

import { banners, pastAlertsCard } from "./alerts.js";
import { call } from "./api.js";
import { breakdownCard, loadBreakdown } from "./breakdown.js";
import { conversationsCard } from "../../report/html/scripts/conversations.js";
import { h } from "../../report/html/scripts/dom.js";
import { causesCard, findingsCard } from "../../report/html/scripts/findings.js";
import { headline, isClear, savingsNotice, tiles, troubles, verdictLine } from "../../report/html/scripts/headline.js";
import { entriesCard, keepWarmCard, prefillsCard, recentCard } from "./live_cards.js";
import { choice, prose } from "../../report/html/scripts/parts.js";
import { playground } from "./playground.js";
import { openPlayground } from "./scenario.js";
import { topBar } from "../../report/html/scripts/shell.js";
import { mount, state, update } from "../../report/html/scripts/state.js";
import { amortisationCard, costCard, firstTokenCard, readRatioCard } from "../../report/html/scripts/timeline.js";
import { unpack } from "../../report/html/scripts/unpack.js";
import { amendView, currentView, goTo, viewFilters, viewLink } from "./view.js";
import { emptyState, keyPrompt } from "./welcome.js";
import { capitalised } from "../../report/html/scripts/words.js";

const POLL_MS = 2000;
// A day or a week takes the server longer to sum, and changes less.
const SLOW_POLL_MS = 10_000;
const PATIENCE_MS = 5000;
let pollTimer = null;
let latestPoll = 0;

const TABS = {
  overview: ({ overview }) => overview && (overview.empty ? prefillsCard(overview) || emptyState(overview.source) : dashboard(overview)),
  conversations: ({ conversations }) => conversations && conversationsCard(conversations),
  playground,
};
const currentTab = () => (Object.hasOwn(TABS, currentView().tab) ? currentView().tab : "overview");

async function poll() {
  clearTimeout(pollTimer);
  const own = ++latestPoll;
  // The user may choose another view while a call is under way.
  const isOvertaken = () => own !== latestPoll;
  try {
    const overview = await call("overview", { query: viewFilters(), patienceMs: patienceMs() });
    if (isOvertaken()) return;
    // The server chooses the first period, and only the user changes it after that.
    if (!currentView().window && currentTab() === "overview") amendView({ window: overview.window });
    update({ overview, outage: null });
    if (currentTab() === "overview" && !overview.empty) await Promise.all([loadMisses(), loadBreakdown(patienceMs())]);
    showFinding();
  } catch (error) {
    if (isOvertaken()) return;
    // A link from another console may name a period that this one lacks.
    if (error.status === 400 && error.message.startsWith("window")) return amendView({ window: null }), poll();
    state.outage = error.status === 401 ? null : error.message;
  }
  if (isOvertaken()) return;
  update({ refiltering: false });
  const isLive = state.overview?.source !== "logs" || state.outage != null;
  if (isLive && !document.hidden && currentTab() === "overview" && state.keyRequest == null) {
    pollTimer = setTimeout(poll, ["day", "week"].includes(state.overview?.window) ? SLOW_POLL_MS : POLL_MS);
  }
}

/** Logs are summed on the first call, which may take long. */
const patienceMs = () => (state.overview == null || state.overview.source === "logs" ? null : PATIENCE_MS);

/** Scroll to the finding that a link named, once it is drawn. */
function showFinding() {
  if (state.findingToShow == null || state.findingToShow !== state.openFinding) return;
  state.findingToShow = null;
  document.querySelector("ol.findings > .open")?.scrollIntoView();
}

async function loadMisses() {
  const { openFinding: finding } = state;
  if (finding == null) return;
  const { misses } = await call("misses", { query: { ...viewFilters(), finding }, patienceMs: patienceMs() });
  if (state.openFinding !== finding) return;
  // The first place follows the newest miss. Further back, the reader keeps the one being read.
  const kept = state.missPosition > 0 ? misses.findIndex(({ id }) => id === state.openMisses?.[state.missPosition]?.id) : 0;
  update({ openMisses: misses, missPosition: kept < 0 ? state.missPosition : kept });
}

function enter() {
  const { finding = null } = currentView();
  const isNew = finding !== state.openFinding;
  if (isNew) Object.assign(state, { openFinding: finding, openMisses: null, missPosition: 0 });
  // One that the user has just pressed is in view already.
  if (isNew && state.pressedFinding !== finding) state.findingToShow = finding;
  state.pressedFinding = null;
  update({ refiltering: currentTab() === "overview" });
  if (currentTab() === "overview" || state.overview == null) poll();
  if (currentTab() === "playground") openPlayground();
  if (currentTab() === "conversations" && state.conversations == null) {
    call("conversations").then(
      (packed) => update({ conversations: unpack(packed).conversations }),
      // Only a console over logs has them.
      (error) => error.status === 404 && location.replace(viewLink({ tab: "overview" })),
    );
  }
}

const filter = (changes) => goTo({ ...changes, finding: null });

const MISS_SOURCE = {
  misses: () => state.openMisses,
  open: (finding) => {
    state.pressedFinding = finding;
    goTo({ finding });
  },
  extra: (miss) =>
    (miss.before ?? miss.after) == null &&
    miss.offset != null &&
    h("p.muted", prose("No prompt text is stored. Start with `--store-excerpts` to see the text before and after.")),
};

function consolePage() {
  const { overview, outage, keyRequest } = state;
  const link = (tab, text) => h("a", { href: viewLink({ tab }), "aria-current": tab === currentTab() ? "page" : null }, text);
  return [
    topBar(
      "console",
      h(
        "nav",
        link("overview", "Overview"),
        overview?.source === "logs" && !overview.empty && link("conversations", "Conversations"),
        link("playground", "Playground"),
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
        verdictLine(totals),
      ),
      filterBar(overview),
    ),
    banners(overview),
    troubles(totals),
    hasTraffic && [
      tiles(totals),
      savingsNotice(overview.gateway),
      h("div.columns.wide-first", costCard(overview), causesCard(overview.causes)),
      (overview.findings.length > 0 || isClear(totals)) && findingsCard(overview.findings, MISS_SOURCE),
      breakdownCard(overview),
      h("div.trends", readRatioCard(overview), amortisationCard(overview), firstTokenCard(overview)),
    ],
    (overview.cache ?? overview.keep_warm) != null &&
      h("div.columns.wide-first", entriesCard(overview), keepWarmCard(overview.keep_warm)),
    prefillsCard(overview),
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
    timed && choice("Period", names, currentView().window ?? window, (chosen) => goTo({ window: chosen })),
  );
}

function selector(field, everything, known) {
  const chosen = viewFilters()[field];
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

mount(consolePage);
enter();
addEventListener("hashchange", enter);
document.addEventListener("visibilitychange", () => document.hidden || poll());
