// What the console shows before it has traffic, or before it has a key.

import { hasKey, rememberKey } from "./api.js";
import { h } from "../../report/html/scripts/dom.js";
import { update } from "../../report/html/scripts/state.js";

const pointClient = (title, text) => [title, text, `export ANTHROPIC_BASE_URL=${location.origin}`];
const FIRST_STEPS = {
  serve: () => [
    pointClient("Point a client here", "Any Anthropic SDK reads this variable."),
    [
      "Send a long prompt twice",
      "Add this field to the request. The first call writes the cache, and the second reads it.",
      'cache_control={"type": "ephemeral"}',
    ],
  ],
  proxy: () => [
    pointClient("Point an Anthropic client here", "Its API key stays as it is."),
    ["Or an OpenAI client", "Use this one if the proxy's provider has OpenAI's API.", `export OPENAI_BASE_URL=${location.origin}/v1`],
  ],
};
const COMMANDS = [
  ["Open your logs", "Our log format, Claude Code transcripts, HAR files, cassettes or Bedrock logs.", "warmfront console path/to/logs"],
  ["Watch live traffic", "The proxy serves this console for all that passes through it.", "warmfront proxy anthropic"],
  ["Serve an open model", "With a real prompt cache, and this console too.", "warmfront serve"],
];

export function emptyState(source) {
  const isLive = source !== "logs";
  const step = ([title, text, command]) => h("li", h("h2", title), h("p.muted", text), h("pre", command));
  return h(
    "section.card.welcome",
    h("h1", isLive ? "Waiting for the first request" : "No logs are open"),
    isLive && h("p.muted", "This page fills in by itself."),
    source !== "ledger" && h("ul.steps", (isLive ? FIRST_STEPS[source]() : COMMANDS).map(step)),
    h("p", h("a.button.primary", { href: "#playground" }, "Learn the rules in the playground")),
  );
}

export function keyPrompt(message, retry) {
  const submit = (event) => {
    event.preventDefault();
    rememberKey(event.target.elements.key.value.trim());
    update({ keyRequest: null });
    retry();
  };
  // A header cannot carry other characters.
  const field = { type: "password", name: "key", required: true, pattern: "[ -~]+", autocomplete: "off", autofocus: true };
  return h(
    "form.card.welcome",
    { onsubmit: submit },
    h("h1", "This console needs a key"),
    h("p.muted", message),
    hasKey() && h("p.notice.alarm", { role: "alert" }, "That key was not accepted."),
    h("p.together", h("label.together", "Admin key", h("input", field)), h("button.button.primary", "Open")),
    h("p.muted", "The key stays in this tab until you close it."),
  );
}
