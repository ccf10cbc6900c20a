// Numbers and times as people read them. An unknown value is a dash, never a zero.

const UNKNOWN = "–";
const numbers = (options) => new Intl.NumberFormat("en-US", options).format;
const WHOLE = numbers({ maximumFractionDigits: 0 });
const COMPACT = numbers({ notation: "compact", maximumSignificantDigits: 3 });
const SIGNIFICANT = numbers({ maximumSignificantDigits: 3 });
const DOLLARS = numbers({ style: "currency", currency: "USD", maximumFractionDigits: 0 });
const CENTS = numbers({ style: "currency", currency: "USD" });
const FRACTIONS = numbers({ style: "currency", currency: "USD", maximumSignificantDigits: 2 });
const known = (format) => (value) => (value == null ? UNKNOWN : format(value));

export const count = known(WHOLE);
export const compact = known(COMPACT);
export const times = known((value) => `${value.toFixed(value < 100 ? 2 : 0)}×`);

export const usd = known((value) => {
  const size = Math.abs(value);
  if (size >= 1000) return DOLLARS(value);
  return size > 0 && size < 0.095 ? FRACTIONS(value) : CENTS(value);
});
export const shortUsd = known((value) => (Number.isInteger(value) ? `$${COMPACT(value)}` : usd(value)));

export const percent = known((share) => {
  // Rounding must not turn "nearly all" into all, nor "a little" into none.
  if (share > 0.999 && share < 1) return ">99.9%";
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${Number((share * 100).toFixed(1))}%`;
});

export const bytes = known((size) => {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${SIGNIFICANT(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

export const duration = known((seconds) => {
  if (seconds > 0 && seconds < 1) return `${SIGNIFICANT(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${SIGNIFICANT(seconds)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return inUnits(whole, 60, "min", "s");
  if (whole < 86400) return inUnits(Math.round(whole / 60), 60, "h", "min");
  return inUnits(Math.round(whole / 3600), 24, "d", "h");
});

export function countdown(seconds) {
  const whole = Math.ceil(seconds);
  return whole > 3600 ? duration(whole) : `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

function inUnits(amount, perLarge, large, small) {
  const rest = amount % perLarge;
  return `${Math.floor(amount / perLarge)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
}

const DAY = { month: "short", day: "numeric" };
const MINUTE = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

function localTime(options) {
  const format = new Intl.DateTimeFormat("en-US", options).format;
  return known((seconds) => format(seconds * 1000));
}

export const day = localTime(DAY);
export const minute = localTime(MINUTE);
export const second = localTime({ ...MINUTE, second: "2-digit" });
export const dayAndMinute = localTime({ ...DAY, ...MINUTE });
export const moment = localTime({ ...DAY, ...MINUTE, second: "2-digit" });
export const fullDate = localTime({ ...DAY, ...MINUTE, year: "numeric", timeZoneName: "short" });

export function plural(amount, one, many = `${one}s`) {
  return `${count(amount)} ${amount === 1 ? one : many}`;
}

/** A share as a CSS length, kept within its box. */
export function extent(part, whole) {
  return `${whole > 0 ? +Math.max(0, Math.min(100, (100 * part) / whole)).toFixed(3) : 0}%`;
}

export const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
export const largest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);
