// The HTML report.

import { conversationsCard, showRequest } from "./conversations.js";
import { h } from "./dom.js";
import { causesCard, findingsCard } from "./findings.js";
import { count, fullDate, percent, plural, times, usd } from "./format.js";
import { headline, isClear, readShare, savingsNotice, tiles, verdictLine } from "./headline.js";
import { baselineCard, layoutsCard, recommendationNotice } from "./layouts.js";
import { TOKEN_KINDS, button, card, legend, prose, table, usageBar } from "./parts.js";
import { topBar } from "./shell.js";
import { embedded, mount, update } from "./state.js";
import { costCard } from "./timeline.js";
import { unpack } from "./unpack.js";

const SECTIONS = { timeline: "Timeline", findings: "Findings", prompts: "Prompts", conversations: "Conversations", models: "Models" };

const report = embedded();
const { conversations, missesByFinding } = unpack(report.packed);
const missSource = {
  misses: (finding) => missesByFinding.get(finding.id),
  open: (openFinding) => update({ openFinding, missPosition: 0 }),
  extra: (miss) => h("p", button("Show in its conversation", () => showRequest(miss))),
};

const [avoidable, unavoidable] = [true, false].map((is) => report.findings.filter((finding) => finding.avoidable === is));

function reportPage() {
  const hasFindings = avoidable.length > 0 || isClear(report.totals);
  const absent = { findings: !hasFindings && unavoidable.length === 0, prompts: report.layouts.length === 0 };
  const links = Object.entries(SECTIONS).map(([id, text]) => !absent[id] && h("a", { href: `#${id}` }, text));
  return [
    topBar("report", h("nav", links)),
    h(
      "main",
      h("div.lede", headline(report.totals), h("p.muted", scope()), verdictLine(report.totals)),
      tiles(report.totals),
      recommendationNotice(report.recommendation),
      savingsNotice(report.gateway),
      report.notes.map((note) => h("p.notice.alarm", prose(note))),
      caveats().map((caveat) => h("p.notice", caveat)),
      baselineCard(report.baseline),
      h("div.columns.wide-first", costCard(report), causesCard(report.causes)),
      hasFindings && findingsCard(avoidable, missSource),
      unavoidable.length > 0 && findingsCard(unavoidable, missSource, hasFindings ? "unavoidable" : "findings", "Beyond your control"),
      layoutsCard(report.layouts, report.layout_count),
      conversationsCard(conversations),
      modelsCard(),
      problemsCard(),
      h("footer", agreementLine(), "This page may quote short excerpts of prompts: look before you share it."),
    ),
  ];
}

function scope() {
  const { totals, files, file_count: fileCount, timed, first_s: first, last_s: last } = report;
  return [
    totals.requests > 0 && plural(totals.requests, "request"),
    plural(conversations.first.length, "conversation"),
    timed && `${fullDate(first)} to ${fullDate(last)}`,
    fileCount > files.length ? plural(fileCount, "file") : files.join(", "),
  ]
    .filter(Boolean)
    .join(" · ");
}

/** What the figures rest on, where that is less than a full log. */
function caveats() {
  const predicted = report.totals.predicted_requests;
  const { untimed_requests: untimed, problem_count: problems } = report;
  const unpriced = report.models.filter((model) => model.unpriced_requests > 0).map(({ model }) => model || "an unnamed model");
  const some = unpriced.length > 3 ? [...unpriced.slice(0, 3), `${count(unpriced.length - 3)} more`] : unpriced;
  return [
    ...report.unjudged.map((text) => [prose(text)]),
    unpriced.length > 0 && [`No price is known for ${some.join(", ")}. Tokens are counted, dollars are not. `, prose("Give prices with `--models`.")],
    report.totals.failed_requests > 0 && `${plural(report.totals.failed_requests, "request")} failed.`,
    predicted > 0 && `Usage is predicted from the rules, not billed, for ${plural(predicted, "request")}.`,
    untimed > 0 && `The timeline leaves out ${plural(untimed, "request")} with no time.`,
    problems > 0 && ["Not all of the input could be read: ", h("a", { href: "#problems" }, plural(problems, "problem")), "."],
  ].filter(Boolean);
}

function modelsCard() {
  const number = (title, cell) => ({ title, class: "number", cell });
  const columns = [
    { title: "Model", cell: (row) => h("span.clipped", { title: row.model }, row.model) },
    { title: "Prompt tokens", class: "gauge", cell: (row) => usageBar(row) },
    number("Requests", (row) => count(row.requests)),
    number("Failed", (row) => count(row.failed_requests)),
    number("Unjudged", (row) => count(row.unjudged)),
    number("Misses", (row) => count(row.misses)),
    number("Read", (row) => percent(readShare(row))),
    number("Reads per write", (row) => times(row.write_amortization)),
    number("Input cost", (row) => (row.cost_usd == null ? "Unpriced" : usd(row.input_cost_usd))),
    number("With no caching", (row) => usd(row.uncached_input_cost_usd)),
    number("Lost", (row) => usd(row.lost_usd)),
  ];
  return card("models", "Models", legend(TOKEN_KINDS), table("Models", columns, report.models));
}

function problemsCard() {
  const { problems, problem_count: total } = report;
  const columns = [
    { title: "Where", cell: ({ file, line }) => (line ? `${file}:${line}` : file) },
    { title: "Problem", cell: ({ message }) => message },
  ];
  const aside = problems.length < total && h("span.muted", `The first ${problems.length} of ${count(total)}`);
  return total > 0 && card("problems", "Not read", aside, table("Not read", columns, problems));
}

function agreementLine() {
  const { compared, agreed } = report;
  return compared > 0 && `The rules predicted the billed read for ${count(agreed)} of ${plural(compared, "request")} (${percent(agreed / compared)}). `;
}

mount(reportPage);
// The page is drawn after the browser has looked for the place that its address names.
document.getElementById(location.hash.slice(1))?.scrollIntoView();
