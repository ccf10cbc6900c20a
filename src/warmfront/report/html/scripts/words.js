// Headings for the names that the data uses. A name without one is spelled out as it is.

const CAUSES = {
  model_changed: "The model changed",
  tools_changed: "The tools changed",
  system_changed: "The system prompt changed",
  messages_changed: "Earlier messages changed",
  settings_changed: "A setting changed",
  expired: "The entry expired",
  out_of_lookback: "The entry was out of lookback",
  concurrent_write: "The first write was still under way",
  below_minimum: "The prefix is too short to cache",
  no_marker: "No marker ends the repeated prefix",
  fixed_text_last: "Fixed text stands behind changing text",
  evicted: "The entry was evicted, or is on another replica",
  unexplained: "Unexplained",
};

export const spelled = (name) => name.replaceAll("_", " ");
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const causeTitle = (cause) => CAUSES[cause] ?? capitalised(spelled(cause));
export const lifetime = (ttlS) => (ttlS % 3600 ? `${ttlS / 60}m` : `${ttlS / 3600}h`);

const FAILURES = {
  error: "an error in the response",
  cut: "an answer that was cut off",
  web_page: "a web page in place of an answer",
  rejected: "markers that the API refuses",
  status_499: "the client giving up before the answer ended (status 499)",
};

/** What a request failed with. */
export const failureText = (failure) => FAILURES[failure] ?? spelled(failure);
