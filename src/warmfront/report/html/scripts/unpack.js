// Reads what conversations.py packs.

import { sum } from "./format.js";

const byLoss = (a, b) => b.lost_usd - a.lost_usd || b.lost_tokens - a.lost_tokens;

/** The conversations in each of three orders, and each finding's misses, dearest first. */
export function unpack({ conversations: rows, pool }) {
  const conversations = rows.map(([name, requests], position) => unpackConversation(name, requests, position, pool));
  const misses = conversations.flatMap(({ requests }) => requests.flatMap(({ miss }) => miss ?? []));
  return {
    conversations: {
      first: conversations,
      lost: conversations.toSorted(byLoss),
      longest: conversations.toSorted((a, b) => b.requests.length - a.requests.length),
    },
    missesByFinding: Map.groupBy(misses.sort(byLoss), (miss) => miss.finding),
  };
}

function unpackConversation(name, rows, position, pool) {
  // One that is named after its first line needs no folders, which would crowd out the line.
  const isPlace = name.startsWith(`${pool[rows[0][0]]}:`);
  const conversation = { name: isPlace ? name.split(/[\\/]/).at(-1) : name, position };
  const requests = rows.map((row, index) => unpackRequest(row, conversation, index, pool));
  const misses = requests.flatMap(({ miss }) => miss ?? []);
  return Object.assign(conversation, {
    requests,
    models: [...new Set(requests.map(({ model }) => model))],
    misses: misses.length,
    lost_tokens: sum(misses.map((miss) => miss.lost_tokens)),
    lost_usd: sum(misses.map((miss) => miss.lost_usd)),
  });
}

function unpackRequest(row, conversation, position, pool) {
  const [file, line, time_s, model, verdict, why, predicted, uncached, read, written, cost_usd, miss] = row;
  const origin = { file: pool[file], line, time_s, model: pool[model], conversation, position };
  return {
    verdict: pool[verdict],
    why: pool[why],
    predicted: Boolean(predicted),
    input_tokens: uncached,
    cache_read_input_tokens: read,
    cache_creation_input_tokens: written,
    cost_usd,
    miss: miss && Object.assign(unpackMiss(miss, pool), origin),
    ...origin,
  };
}

function unpackMiss([texts, offset, lost_tokens, lost_usd, stretches], pool) {
  const [finding, cause, path, pattern, fix, before, after] = texts.map((number) => pool[number]);
  const outline = stretches.map((number) => pool[number]);
  return { finding, cause, path, offset, pattern, fix, before, after, lost_tokens, lost_usd, outline };
}
