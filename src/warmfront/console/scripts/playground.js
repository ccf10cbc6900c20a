// The playground: a lesson or the user's own two requests, and what the cache makes of them.

import { blockLegend, blockList, blockStrip } from "../../report/html/scripts/blocks.js";
import { h } from "../../report/html/scripts/dom.js";
import { jsonEditor } from "./editor.js";
import { count, duration, plural } from "../../report/html/scripts/format.js";
import { costCards, outcomeSummary, outcomeWords } from "./outcome.js";
import { button, card, choice, prose, verdict } from "../../report/html/scripts/parts.js";
import { OWN, PROVIDERS, cycleMarker, editScenario, forgetOwn, isPlaying, keepAsOwn } from "./scenario.js";
import { state } from "../../report/html/scripts/state.js";
import { goTo } from "./view.js";
import { lifetime } from "../../report/html/scripts/words.js";

const GAPS_S = [0, 0.1, 1, 2, 3, 10, 30, 60, 120, 240, 290, 300, 360, 600, 900, 1440, 1800, 1860, 3000, 3540, 3600, 7200, 43200, 86400];
const COUNTS = [2, 3, 4, 6, 8, 10, 30, 100, 300, 1000, 10_000, 100_000, 1_000_000];
const LONGEST_GAP_S = 30 * 86400;

export function playground() {
  const { presets, preset, outcome, fault } = state;
  const faultNotice = fault != null && fault.place == null && h("p.notice.alarm.fault", { role: "alert" }, prose(fault.message));
  if (presets == null) return faultNotice;
  return h(
    "div.playground",
    { "aria-busy": isPlaying() },
    h(
      "ol.presets",
      { "aria-label": "Lessons" },
      presets.map((each, index) => presetButton(index + 1, each.title, each.name, each === preset)),
      presetButton("+", "Your own", OWN, preset == null),
    ),
    h(
      "div.stack",
      { class: fault != null ? "outdated" : null },
      h("section.card.stack.lesson", preset == null ? ownHead() : lessonHead(preset), timing(state.scenario)),
      outcome && [outcomeSummary(outcome), costCards(outcome)],
      h("div.columns", [0, 1].map(requestCard)),
      preset != null &&
        state.variant == null &&
        h("p.notice.spread.draft", "These edits are not saved, since you have requests of your own.", button("Replace my own with these", keepAsOwn)),
      faultNotice,
    ),
  );
}

function presetButton(rank, title, lesson, pressed) {
  const props = { "aria-pressed": pressed, onclick: () => goTo({ lesson, variant: null }) };
  return h("li", h("button", props, h("span.rank", { "aria-hidden": true }, rank), title));
}

function lessonHead({ name, title, lesson, fix }) {
  return [
    h(
      "div.spread",
      h("h1", title),
      h(
        "div.together",
        choice("Rules", PROVIDERS, state.rules, (rules) => goTo({ lesson: name, rules })),
        choice("Scenario", { mistake: "The mistake", fixed: "The fix" }, state.variant, (variant) => goTo({ lesson: name, variant })),
      ),
    ),
    h("p", prose(lesson), " ", state.variant === "fixed" && h("strong", prose(fix))),
  ];
}

function ownHead() {
  const { outcome, own, unsaved } = state;
  return [
    h(
      "div.spread",
      h("h1", "Your own requests"),
      h("div.together", outcome && h("span.tag", `${PROVIDERS[outcome.provider]}'s rules`), own != null && button("Forget them", forgetOwn)),
    ),
    h(
      "p",
      "Paste two request bodies below, in Claude's, Bedrock's, OpenAI's or Gemini's format. ",
      unsaved ? h("strong.bad", "This browser could not save them, so a reload loses them.") : "Only this browser keeps them, and they reach no provider.",
    ),
  ];
}

function timing({ gap_s: gap, sends }) {
  return h(
    "div.columns",
    amount("Gap between requests", "Seconds between requests", duration(gap), GAPS_S, { value: gap, max: LONGEST_GAP_S, step: "any" }, (to) => editScenario({ gap_s: to })),
    amount("Requests sent", "Number of requests", count(sends), COUNTS, { value: sends }, (to) => editScenario({ sends: to })),
  );
}

/** A slider over round values, and a field for any other. */
function amount(label, fieldLabel, reading, steps, field, change) {
  const position = steps.findLastIndex((step) => step <= field.value);
  const slider = { type: "range", min: 0, max: steps.length - 1, value: position, "aria-label": label, "aria-valuetext": reading };
  // What is being typed stays as it is, though it may not be a number yet.
  const typing = document.activeElement.ariaLabel === fieldLabel && { value: document.activeElement.value };
  const oninput = ({ target }) => target.reportValidity() && change(target.valueAsNumber);
  return h(
    "div.slider",
    h("span.spread", h("span.muted", label), h("b", { "aria-hidden": true }, reading)),
    h("input", { ...slider, oninput: (event) => change(steps[event.target.valueAsNumber]) }),
    h("input", { type: "number", required: true, min: steps[0], max: steps.at(-1), "aria-label": fieldLabel, ...field, ...typing, oninput }),
  );
}

function requestCard(index) {
  const [name, id] = [`Request ${"AB"[index]}`, `request-${"ab"[index]}`];
  const { outcome, fault, scenario } = state;
  const request = outcome?.requests[index];
  const change = (text) => editScenario({ requests: state.scenario.requests.with(index, text) });
  return card(
    id,
    name,
    request &&
      h(
        "span.together",
        // The outcome's own card may be out of sight of whoever is typing.
        index === 1 && fault == null && verdict(...outcomeWords(outcome)),
        h("span.muted", `${plural(request.blocks.length, "block")}, ${count(request.tokens)} tokens`),
      ),
    h(
      "div.stack.request-editor",
      jsonEditor(`${id}-json`, `${name} as JSON`, scenario.requests[index], change, fault?.place?.request === index ? fault : null),
      request && requestBlocks(request.blocks, index),
    ),
  );
}

function requestBlocks(blocks, index) {
  return [
    blockStrip(blocks),
    blockList(blocks, {
      marker: (block, position) => block.markable && markerButton(block, () => cycleMarker(index, position)),
      below: (_, position) => position === state.outcome.shared_blocks - 1 && h("p.shared-end", "Shared prefix ends"),
    }),
    blockLegend(blocks),
    blocks.some((block) => block.markable) && h("p.muted.hint", "Press + to add a marker, and a marker to change it."),
  ];
}

function markerButton({ path, marker_ttl_s: ttl }, onclick) {
  const now = ttl == null ? "none" : lifetime(ttl);
  return h(
    "button.marker",
    { class: ttl == null ? "unset" : null, "aria-label": `Marker on ${path}: ${now}`, title: "Add, lengthen or remove a marker", onclick },
    ttl == null ? "+" : `◆ ${now}`,
  );
}
