// Every conversation as stacked bars, one bar a request, and the chosen request below them.

import { chart, sparkline } from "./chart.js";
import { h } from "./dom.js";
import { lostText, whatMissed } from "./findings.js";
import { compact, count, duration, moment, plural, usd } from "./format.js";
import { fixLine, missAnatomy } from "./miss.js";
import { TOKEN_KINDS, button, card, choice, facts, legend, pager, prose, verdict } from "./parts.js";
import { state, update } from "./state.js";
import { tokenSeries } from "./timeline.js";
import { causeTitle, failureText } from "./words.js";

const CONVERSATIONS_A_PAGE = 6;
const BARS_A_CHART = 120;
const BARS_A_SPARKLINE = 60;
const ORDER_NAMES = { lost: "Most lost", longest: "Longest", first: "Earliest" };

/** `ordered` holds the conversations in each order, as `unpack` gives them. */
export function conversationsCard(ordered) {
  const conversations = ordered[state.conversationOrder ?? "lost"];
  const listed = matching(conversations);
  const chosen = state.conversation ?? ordered.lost[0];
  const pages = Math.ceil(listed.length / CONVERSATIONS_A_PAGE);
  const page = state.conversationPage ?? 0;
  const onPage = listed.slice(page * CONVERSATIONS_A_PAGE, (page + 1) * CONVERSATIONS_A_PAGE);
  const relist = (changes) => update({ ...changes, conversationPage: 0 });
  const search = {
    type: "search",
    value: state.conversationQuery ?? "",
    placeholder: "Find by name, model or file:line",
    "aria-label": "Find a conversation",
    oninput: ({ target: { value } }) => {
      const found = requestAt(conversations, value.trim());
      relist({ conversationQuery: value, found, ...(found && { conversation: found.conversation, request: found.position }) });
    },
  };
  return card(
    "conversations",
    ["Conversations ", h("span.muted", count(conversations.length))],
    h(
      "div.together",
      h("input", search),
      conversations.length > 1 && choice("Order", ORDER_NAMES, state.conversationOrder ?? "lost", (conversationOrder) => relist({ conversationOrder })),
    ),
    conversations.length > 1 && h("ul.conversations", onPage.map((one) => conversationTile(one, one === chosen))),
    listed.length === 0 && h("p.nothing", "No conversation has that name, model or line."),
    pages > 1 && pager(`Page ${count(page + 1)} of ${count(pages)}`, page, pages, (conversationPage) => update({ conversationPage })),
    conversationDetail(chosen),
  );
}

export function showRequest(request) {
  update({ conversation: request.conversation, request: request.position });
  const plot = document.querySelector("#conversations .plot");
  plot.closest(".conversation-detail").scrollIntoView();
  plot.focus({ preventScroll: true });
}

/** By `file:line` as the terminal prints it. Folders at its start may be left out. */
function requestAt(conversations, place) {
  const [, file, line] = place.match(/^(.*):(\d+)(?:, character [\d,]+)?$/) ?? [];
  if (line == null) return null;
  const alike = conversations.flatMap(({ requests }) => requests.filter((request) => request.line === Number(line) && request.file.endsWith(file)));
  return alike.find((request) => request.file === file) ?? alike[0];
}

function matching(conversations) {
  if (state.found) return [state.found.conversation];
  const query = (state.conversationQuery ?? "").trim().toLowerCase();
  const matches = ({ name, models }) => [name, ...models].some((text) => text.toLowerCase().includes(query));
  return query ? conversations.filter(matches) : conversations;
}

function conversationTile(conversation, chosen) {
  const { name, requests, misses, lost_usd: dollars, lost_tokens: tokens } = conversation;
  const sampled = sample(requests);
  return h(
    "li",
    { key: conversation.position },
    h(
      "button.conversation",
      { "aria-pressed": chosen, onclick: () => update({ conversation, request: null }) },
      h("span.conversation-name", h("strong", name), h("span.muted", plural(requests.length, "request"))),
      sparkline(tokenSeries(sampled).bars, missIndexes(sampled)),
      misses === 0
        ? withoutMisses(requests)
        : verdict("bad", `${plural(misses, "miss", "misses")}, ${dollars > 0 ? usd(dollars) : `${compact(tokens)} tokens`} lost`),
    ),
  );
}

function withoutMisses(requests) {
  const [failed, unjudged] = ["failed", "unjudged"].map((name) => requests.filter((request) => request.verdict === name).length);
  if (failed > 0) return verdict("bad", `${count(failed)} failed`);
  if (unjudged > 0) return verdict("plain", `${count(unjudged)} unjudged`);
  return requests.some((request) => request.predicted) ? verdict("plain", "No misses predicted") : verdict("good", "No misses");
}

/** One request from each stretch of a long conversation: its miss, if it has one. */
function sample(requests) {
  const step = Math.ceil(requests.length / BARS_A_SPARKLINE);
  return Array.from({ length: Math.ceil(requests.length / step) }, (_, index) => {
    const stretch = requests.slice(index * step, (index + 1) * step);
    return stretch.find((request) => request.miss) ?? stretch[0];
  });
}

const missIndexes = (requests) => requests.flatMap((request, index) => (request.miss ? [index] : []));

function conversationDetail(conversation) {
  const { name, requests } = conversation;
  const missed = missIndexes(requests);
  const position = state.request ?? missed[0] ?? 0;
  const go = (to) => update({ conversation, request: Math.max(0, Math.min(requests.length - 1, to)) });
  const charts = Math.ceil(requests.length / BARS_A_CHART);
  const width = Math.ceil(requests.length / charts);
  const first = position - (position % width);
  const inView = requests.slice(first, first + width);
  const [earlier, later] = [missed.findLast((i) => i < position), missed.find((i) => i > position)];
  const title = (index) => {
    const { miss } = inView[index];
    return `Request ${count(first + index + 1)}${miss ? `. ${causeTitle(miss.cause)}` : ""}`;
  };
  const range = `Requests ${count(first + 1)} to ${count(first + inView.length)} of ${count(requests.length)}`;
  return h(
    "div.conversation-detail",
    h("div.spread", h("h3", name), legend([...TOKEN_KINDS, { name: "Miss", fill: "flag" }])),
    chart({
      id: "conversation",
      label: `Requests of ${name}`,
      ...tokenSeries(inView),
      flags: missIndexes(inView),
      title,
      xLabel: (index) => count(first + index + 1),
      selected: position - first,
      select: (index) => go(first + index),
    }),
    charts > 1 && pager(range, first / width, charts, (to) => go(to * width)),
    h(
      "div.request",
      h(
        "div.spread",
        h("h3", `Request ${count(position + 1)} of ${count(requests.length)}`),
        missed.length > 0 &&
          h("span.together", button("Previous miss", () => go(earlier), earlier != null), button("Next miss", () => go(later), later != null)),
      ),
      requestDetail(requests[position], requests[position - 1]),
    ),
  );
}

function requestDetail(request, previous) {
  const { time_s: time, miss } = request;
  return [
    facts([
      time != null && ["Time", moment(time)],
      time != null && previous?.time_s != null && ["Since the last", duration(time - previous.time_s)],
      ["In the log", `${request.file}:${request.line}`],
      ["Model", request.model],
      ...TOKEN_KINDS.map(({ name, field }) => [name, count(request[field])]),
      ["Input cost", request.cost_usd == null ? "Not known" : usd(request.cost_usd)],
      ["Verdict", request.verdict],
      request.predicted && ["Usage", "Predicted, not billed"],
    ]),
    request.verdict !== "miss" && h("p", conclusion(request)),
    miss && [h("div.spread", whatMissed(miss), verdict("bad", `${lostText(miss)} lost`)), fixLine(miss.fix), missAnatomy(miss)],
  ];
}

function conclusion({ verdict: name, why, predicted }) {
  if (name === "failed") return verdict("bad", `This request failed with ${failureText(why)}.`);
  if (name === "unjudged") return verdict("plain", prose(`Unjudged: ${why}.`));
  return predicted ? verdict("plain", "No loss is predicted.") : verdict("good", "Nothing reusable was lost.");
}
