// What the playground's scenario comes to: hit or miss, the usage of each send, and the cost.

import { pointOfChange } from "../../report/html/scripts/change.js";
import { chart } from "../../report/html/scripts/chart.js";
import { h } from "../../report/html/scripts/dom.js";
import { whatMissed } from "../../report/html/scripts/findings.js";
import { count, duration, largest, percent, plural, usd } from "../../report/html/scripts/format.js";
import { fixLine } from "../../report/html/scripts/miss.js";
import { TOKEN_KINDS, bar, card, facts, legend, verdict } from "../../report/html/scripts/parts.js";
import { tokenSeries } from "../../report/html/scripts/timeline.js";
import { causeTitle } from "../../report/html/scripts/words.js";

const POLICIES = {
  as_sent: "As written above",
  no_cache: "No markers",
  ttl_5m: "Every marker 5m",
  ttl_1h: "Every marker 1h",
};

export function outcomeSummary(outcome) {
  const { miss, sends } = outcome;
  const { usage } = sends[1];
  let [tone, word] = usage.cache_read_input_tokens > 0 ? ["good", "B hits"] : ["plain", "B reads nothing"];
  if (miss) [tone, word] = ["bad", usage.cache_read_input_tokens > 0 ? "B partly misses" : "B misses"];
  if (outcome.requests[1].rejections.length > 0) [tone, word] = ["bad", "B is refused"];
  return h(
    `section.card.stack.outcome.${tone}-edge`,
    { "aria-label": "Outcome" },
    h(
      "div.spread",
      h("div.together", { role: "status" }, h("h2", verdict(tone, word)), miss && whatMissed(miss)),
      facts([
        ["Shared prefix", `${plural(outcome.shared_blocks, "block")}, ${count(outcome.shared_tokens)} tokens`],
        ...TOKEN_KINDS.map(({ name, field }) => [name, count(usage[field])]),
        outcome.input_cost_usd != null && [`Input cost of ${sends.length > 2 ? `all ${sends.length}` : "both"}`, usd(outcome.input_cost_usd.as_sent)],
      ]),
    ),
    miss && fixLine(miss.fix),
    (miss?.before ?? miss?.after) != null && pointOfChange(miss),
  );
}

export function sendsCard({ sends }) {
  const title = (index) => {
    const { start_s: start, cause } = sends[index];
    return `${index ? "B" : "A"} at ${duration(start)}${cause ? `. ${causeTitle(cause)}` : ""}`;
  };
  return card(
    "sends",
    "Tokens of each request",
    legend([...TOKEN_KINDS, { name: "Miss", fill: "flag" }]),
    chart({
      id: "sends",
      fewestSlots: 4,
      label: "Tokens of each request",
      ...tokenSeries(sends.map(({ usage }) => usage)),
      flags: sends.flatMap(({ cause }, index) => (cause ? [index] : [])),
      title,
      xLabel: (index) => (index ? "B" : "A"),
    }),
  );
}

export function costComparisonCard({ input_cost_usd: costs, sends, model }) {
  const most = largest(Object.values(costs ?? {}));
  const row = ([policy, name]) => {
    const change = costs[policy] / costs.no_cache - 1;
    return h(
      "li",
      h(
        "div.cause",
        name,
        h(
          "span.together",
          Math.abs(change) > 1e-9 && (change < 0 ? verdict("good", `${percent(-change)} less`) : verdict("bad", `${percent(change)} more`)),
          h("b.number", usd(costs[policy])),
        ),
      ),
      bar(costs[policy], most, "paid"),
    );
  };
  return card(
    "comparison",
    `Input cost of ${plural(sends.length, "request")}`,
    h("span.muted", model),
    costs == null ? h("p.nothing", "This model has no known price.") : h("ul.causes", Object.entries(POLICIES).map(row)),
    h("p.muted.small-print", "Token counts are estimates. Prices are list prices."),
  );
}
