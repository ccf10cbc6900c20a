// What the playground's scenario comes to: hit or miss, and what many such requests cost.

import { pointOfChange } from "../../report/html/scripts/change.js";
import { chart } from "../../report/html/scripts/chart.js";
import { h } from "../../report/html/scripts/dom.js";
import { whatMissed } from "../../report/html/scripts/findings.js";
import { count, duration, largest, percent, plural, shortUsd, usd } from "../../report/html/scripts/format.js";
import { fixLine } from "../../report/html/scripts/miss.js";
import { TOKEN_KINDS, bar, card, facts, legend, prose, verdict } from "../../report/html/scripts/parts.js";
import { lifetime } from "../../report/html/scripts/words.js";

const POLICY_FILLS = { as_sent: "wedge", no_cache: "baseline", ttl_5m: "disc", ttl_1h: "square" };

function policyName(policy, { ttls_s: ttls }) {
  if (ttls[policy] != null) return `${lifetime(ttls[policy])} marker`;
  return policy === "as_sent" ? "As written" : "No cache";
}

const refusedNames = ({ requests }) => ["A", "B"].filter((_, index) => requests[index].rejections.length > 0);

/** A tone and a few words. */
export function outcomeWords(outcome) {
  const refused = refusedNames(outcome);
  const reads = outcome.requests[1].usage.cache_read_input_tokens > 0;
  if (refused.length > 0) return ["bad", refused.length > 1 ? "A and B are refused" : `${refused} is refused`];
  if (outcome.unjudged != null) return ["plain", "B cannot be judged"];
  if (outcome.miss) return ["bad", reads ? "B partly misses" : "B misses"];
  return reads ? ["good", "B hits"] : ["plain", "B reads nothing"];
}

export function outcomeSummary(outcome) {
  const { miss, requests, caveat } = outcome;
  const { usage } = requests[1];
  const [tone, word] = outcomeWords(outcome);
  return h(
    `section.card.stack.outcome.${tone}-edge`,
    { "aria-label": "Outcome" },
    h(
      "div.spread",
      h("div.together", { role: "status" }, h("h2", verdict(tone, word)), miss && whatMissed(miss)),
      refusedNames(outcome).length === 0 &&
        outcome.unjudged == null &&
        facts([
          ["Shared prefix", `${plural(outcome.shared_blocks, "block")}, ${count(outcome.shared_tokens)} tokens`],
          ...TOKEN_KINDS.map(({ name, field }) => [name, count(usage[field])]),
        ]),
    ),
    [...new Set(requests.flatMap(({ rejections }) => rejections))].map((reason) => h("p", h("strong", "The API would answer 400: "), reason)),
    outcome.unjudged != null && h("p.notice.unjudged", prose(outcome.unjudged)),
    caveat != null && h("p.notice.caveat", h("strong", "The lesson does not show here. "), caveat),
    miss && fixLine(miss.fix),
    (miss?.before ?? miss?.after) != null && pointOfChange(miss),
  );
}

export function costCards(outcome) {
  if (refusedNames(outcome).length > 0 || outcome.unjudged != null) return null;
  if (outcome.costs == null) return h("p.notice", `No price is known for ${outcome.model}. Give one with `, h("code", "--models"), ".");
  return h("div.columns", comparisonCard(outcome), gapCard(outcome));
}

function comparisonCard({ costs, sends, model }) {
  const most = largest(Object.values(costs.usd));
  const row = ([policy, dollars]) => {
    const change = dollars / costs.usd.no_cache - 1;
    return h(
      "li",
      h(
        "div.cause",
        policyName(policy, costs),
        h(
          "span.together",
          Math.abs(change) > 1e-6 && (change < 0 ? verdict("good", `${percent(-change)} less`) : verdict("bad", `${percent(change)} more`)),
          h("b.number", usd(dollars)),
        ),
      ),
      bar(dollars, most, "paid"),
    );
  };
  const method = [
    "Each request is the size of B, and parts from earlier ones where B parts from A.",
    "ttl_5m" in costs.usd && "The marker rows have one marker, where the shared prefix ends.",
    ...costs.notes,
    "Tokens are estimates.",
  ];
  return card(
    "comparison",
    `Input cost of ${plural(sends, "request")}`,
    h("span.muted", model),
    h("ul.causes", Object.entries(costs.usd).map(row)),
    h("p.muted.small-print", method.filter(Boolean).join(" ")),
  );
}

function gapCard({ costs, gap_s: gap }) {
  const points = costs.by_gap;
  const lines = Object.keys(costs.usd)
    .map((policy) => ({ name: policyName(policy, costs), fill: POLICY_FILLS[policy], values: points.map((point) => point.usd[policy]) }))
    .reverse();
  return card(
    "by-gap",
    "Cost against the gap",
    legend(lines.toReversed()),
    chart({
      id: `by-gap-${gap}`,
      label: "Cost against the gap",
      lines,
      format: usd,
      tick: shortUsd,
      start: points.findIndex((point) => point.gap_s === gap),
      title: (index) => `${duration(points[index].gap_s)} apart`,
      xLabel: (index) => duration(points[index].gap_s),
      isLabelled: (index) => [0, 10, 300, 3600, 43200].includes(points[index].gap_s),
    }),
  );
}
