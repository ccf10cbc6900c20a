// A text area with line numbers, which points at the line of a mistake.

import { h } from "../../report/html/scripts/dom.js";
import { button, prose } from "../../report/html/scripts/parts.js";

/** `fault` is an Error, whose `place` may have a line and a column. */
export function jsonEditor(id, label, text, change, fault) {
  const lines = text.split("\n");
  const { line, column } = fault?.place ?? {};
  const numbers = (from, to) => lines.slice(from, to).map((_, index) => `${from + index + 1}\n`).join("");
  const area = {
    id,
    "aria-label": label,
    "aria-invalid": fault != null,
    spellcheck: "false",
    wrap: "off",
    rows: 14,
    value: text,
    style: line ? `--line:${line}` : null,
    oninput: (event) => change(event.target.value),
    onscroll: ({ target }) => (target.previousSibling.scrollTop = target.scrollTop),
  };
  const showLine = () => {
    const element = document.getElementById(id);
    const offset = lines.slice(0, line - 1).reduce((chars, each) => chars + each.length + 1, column - 1);
    element.setSelectionRange(offset, offset);
    element.focus();
    element.scrollTop = (line - 4) * parseFloat(getComputedStyle(element).lineHeight);
  };
  return [
    h(
      "div.editor",
      h("pre.gutter", { "aria-hidden": true }, line ? [numbers(0, line - 1), h("mark", line), "\n", numbers(line)] : numbers(0)),
      h("textarea", area),
    ),
    fault != null && h("p.notice.alarm.spread", h("span", { role: "alert" }, prose(fault.message)), line != null && button(`Go to line ${line}`, showLine)),
  ];
}
