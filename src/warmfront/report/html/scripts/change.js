// The point of change: where it lies, and the text before and after with the difference marked.

import { h } from "./dom.js";
import { count } from "./format.js";

const SPACES = { " ": "␣", "\t": "⇥", "\n": "↵", "\r": "␍" };
const LETTER = /[A-Za-z_]/;
// Control and format characters draw nothing, or reorder what is around them.
const UNSEEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

export function pointOfChange({ path, offset, before, after }) {
  const hasExcerpts = before != null || after != null;
  return h(
    "div.change",
    h(
      "p",
      h("strong", "Point of change"),
      path != null && [" at ", h("code", path)],
      offset != null && `, character ${count(offset)}`,
    ),
    hasExcerpts && excerpts([...(before ?? "")], [...(after ?? "")]),
  );
}

function excerpts(before, after) {
  const shortest = Math.min(before.length, after.length);
  let [head, tail] = [0, 0];
  while (head < shortest && before[head] === after[head]) head++;
  while (head + tail < shortest && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  // A mark that starts or ends within a word is hard to read.
  const splitsWord = (at) => [before, after].some((text) => LETTER.test(text.at(at - 1) ?? "") && LETTER.test(text.at(at) ?? ""));
  while (head > 0 && splitsWord(head)) head--;
  while (tail > 0 && splitsWord(-tail)) tail--;
  const line = (label, tag, characters) => {
    const end = characters.length - tail;
    const text = (from, to) => characters.slice(from, to).join("");
    return h(
      "div",
      h("dt", label),
      h("dd", visible(text(0, head)), h(tag, visibleChange(text(head, end))), visible(text(end))),
    );
  };
  return h("dl.excerpts", line("Before", "del", before), line("After", "ins", after));
}

function visible(text) {
  return text.replace(UNSEEN, signFor);
}

/** A change made of nothing but white space would otherwise look like no change. */
function visibleChange(text) {
  return text.trim() ? visible(text) : text.replace(/\s/gu, signFor);
}

function signFor(character) {
  const code = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return SPACES[character] ?? `‹U+${code}›`;
}
