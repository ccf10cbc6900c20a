// Stacked bars and lines, with a cursor that follows the pointer or the arrow keys.
// Each series is one element clipped to a polygon in percentages: many bars cost few nodes, the
// chart fits any width without being redrawn, and fill patterns are not stretched.

import { h } from "./dom.js";
import { extent, largest, sum } from "./format.js";
import { swatch } from "./parts.js";
import { state, update } from "./state.js";

const FEWEST_SLOTS = 12;
export const MOST_X_LABELS = 7;
const COUNT_STEPS = [2, 5, 10, 20, 50];
const KEY_STEPS = {
  ArrowLeft: -1,
  ArrowDown: -1,
  ArrowRight: 1,
  ArrowUp: 1,
  PageDown: -10,
  PageUp: 10,
  Home: -Infinity,
  End: Infinity,
};

/**
 * `bars` and `lines` are lists of `{name, fill, values}`, and `flags` the indexes to mark.
 * `format` writes a value, `tick` an axis value, `title(i)` names a column, `xLabel(i)` briefly.
 * `isLabelled(i)` chooses the columns that get a label, where round counts will not do, and
 * `ticks` the values on the axis. `start` is the cursor's first place.
 * With `selected` and `select`, the caller keeps the cursor, and keys may step past either end.
 */
export function chart(spec) {
  const { id, label, bars = [], lines = [], flags = [] } = spec;
  const length = (bars[0] ?? lines[0]).values.length;
  const slots = bars.length ? Math.max(length, spec.fewestSlots ?? FEWEST_SLOTS) : length;
  const clamp = (index) => Math.max(0, Math.min(length - 1, index));
  const cursor = clamp(spec.selected ?? state[`cursor:${id}`] ?? spec.start ?? length - 1);
  const select = spec.select ?? ((index) => update({ [`cursor:${id}`]: clamp(index) }));
  const hovered = state.hover?.id === id ? clamp(state.hover.index) : null;
  const heights = stackHeights(bars, length);
  const ticks = spec.ticks ?? axisTicks(largest([...heights, ...lines.flatMap((line) => line.values)]));
  const top = ticks.at(-1);
  const indexAt = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    return clamp(Math.floor(((event.clientX - box.left) / box.width) * slots));
  };
  const plot = {
    role: "slider",
    tabindex: 0,
    "aria-label": label,
    "aria-valuemin": 1,
    "aria-valuemax": length,
    "aria-valuenow": cursor + 1,
    "aria-valuetext": spoken(spec, cursor),
    onclick: (event) => select(indexAt(event)),
    onpointerleave: () => update({ hover: null }),
    onpointermove: (event) => {
      if (indexAt(event) !== hovered) update({ hover: { id, index: indexAt(event) } });
    },
    onkeydown: (event) => {
      if (!(event.key in KEY_STEPS) || event.altKey || event.metaKey) return;
      event.preventDefault();
      state.hover = null;
      select(cursor + KEY_STEPS[event.key]);
    },
  };
  const column = (index) => `left:${extent(index, slots)};width:${extent(1, slots)}`;
  const at = (index, value) => `left:${extent(index + 0.5, slots)};bottom:${extent(value, top)}`;
  return h(
    "div.chart",
    { key: id, class: [hovered != null && "hovered", spec.select && "selects"].filter(Boolean).join(" ") },
    h(
      "div.plot",
      plot,
      ticks.map((value) =>
        h("div.rule", { style: `bottom:${extent(value, top)}` }, h("span", spec.tick(value))),
      ),
      h("div.cursor", { style: column(cursor) }),
      hovered != null && h("div.hover", { style: column(hovered) }),
      layers(bars, slots, top),
      lines.map((line) => linePath(line, slots, top)),
      lines.map((line) => line.fill !== "baseline" && dots(line, at)),
      flags.map((index) => h("span.flag", { style: at(index, heights[index]) })),
      tip(spec, hovered ?? cursor, slots),
    ),
    xAxis(spec, length, slots),
  );
}

/** The bars alone, small. */
export function sparkline(bars, flags) {
  const length = bars[0].values.length;
  const slots = Math.max(length, FEWEST_SLOTS * 2);
  return h(
    "span.sparkline",
    { "aria-hidden": true },
    layers(bars, slots, largest(stackHeights(bars, length))),
    flags.map((index) => h("span.flag", { style: `left:${extent(index + 0.5, slots)}` })),
  );
}

function stackHeights(bars, length) {
  return Array.from({ length }, (_, index) => sum(bars.map(({ values }) => values[index])));
}

/** Round values from zero to just above `most`. */
function axisTicks(most) {
  if (most <= 0) return [0];
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const step = unit * [1, 2, 5, 10].find((multiple) => most / (unit * multiple) <= 4.5);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

/** Tallest first, so that each series covers the lower part of the one behind it. */
function layers(bars, slots, top) {
  const inset = slots > 130 ? 0 : 0.13;
  const drawn = bars.map(({ fill, values }, depth) => {
    const corners = stackHeights(bars.slice(0, depth + 1), values.length).flatMap((height, i) => {
      if (!(values[i] > 0)) return [];
      const [left, right] = [extent(i + inset, slots), extent(i + 1 - inset, slots)];
      const y = extent(top - height, top);
      return [`${left} 100%,${left} ${y},${right} ${y},${right} 100%`];
    });
    const style = `clip-path:polygon(${corners})`;
    return corners.length > 0 && h(`span.layer.fill-${fill}`, { style });
  });
  return drawn.reverse();
}

function linePath({ fill, values }, slots, top) {
  const moves = values.map((value, index) => {
    if (value == null) return "";
    const [start, y] = [values[index - 1] == null ? "M" : "L", top ? 100 - (100 * value) / top : 100];
    return `${start}${index + 0.5} ${y}`;
  });
  return h(
    `svg.line.line-${fill}`,
    { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none" },
    h("path", { d: moves.join("") }),
  );
}

function dots({ fill, values }, at) {
  return values.map((value, i) => value != null && h(`span.dot.fill-${fill}`, { style: at(i, value) }));
}

function readings({ bars = [], lines = [], format }, index) {
  return [...bars, ...lines].map(({ name, fill, values }) => [name, format(values[index]), fill]);
}

function spoken(spec, index) {
  const values = readings(spec, index).map(([name, value]) => `${name} ${value}`);
  return `${spec.title(index)}: ${values.join(", ")}`;
}

function tip(spec, index, slots) {
  const side = index < slots / 2 ? `left:${extent(index + 1, slots)}` : `right:${extent(slots - index, slots)}`;
  return h(
    "div.tip",
    { style: side },
    h("strong", spec.title(index)),
    readings(spec, index).map(([name, value, fill]) => h("div", swatch(fill), name, h("b", value))),
  );
}

function xAxis(spec, length, slots) {
  const step = slots > FEWEST_SLOTS ? COUNT_STEPS.find((each) => slots / each <= MOST_X_LABELS) : 1;
  const isLabelled = spec.isLabelled ?? ((index) => (index + 1) % step === 0);
  const indexes = Array.from({ length }, (_, index) => index).filter(isLabelled);
  return h(
    "div.x-axis",
    { "aria-hidden": true },
    indexes.map((i) => h("span", { style: `left:${extent(i + 0.5, slots)}` }, spec.xLabel(i))),
  );
}
