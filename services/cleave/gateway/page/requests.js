// The latest requests, and the timeline of the chosen one, or else of the newest.

let latest = [];
let chosen = null; // kept whole, as it may drop out of the list

function drawRequests(requests) {
  latest = requests;
  chosen = requests.find((request) => request.request_id === chosen?.request_id) ?? chosen;
  const shown = chosen?.steps ? chosen : requests[0];
  const longest = Math.max(...requests.map((request) => request.seconds));
  const rows = requests.map((request) => requestRow(request, longest, request === shown));
  redraw(byId("list"), rows.length ? rows : [element("p", "note", "None yet. Try the chat.")]);
  redraw(byId("timeline"), shown ? timeline(shown) : []);
}

function choose(id) {
  chosen = { request_id: id };
  drawRequests(latest);
}

const lengthOf = (step, request) => (step.end ?? request.seconds) - step.start;

function requestRow(request, longest, shown) {
  const failed = !["", "ok", "cancelled"].includes(request.outcome);
  const row = element("button", "request",
    element("code", "", request.request_id.slice(0, 8)),
    element("time", "note", new Date(1000 * request.arrived).toLocaleTimeString("en-GB")),
    element("span", failed ? "error" : "", request.outcome.replaceAll("_", " ") || "running"),
    element("span", "bar", ...request.steps.map((step) => piece(step.name, lengthOf(step, request) / longest))),
    element("span", "", duration(request.seconds)));
  row.value = request.request_id;
  row.setAttribute("aria-pressed", shown);
  return row;
}

function timeline(request) {
  const facts = [
    request.model,
    `${counted(request.prompt_tokens, "token")} in (${request.cached_tokens} cached)`,
    request.kind === "generate" && `${request.generated_tokens.toLocaleString("en")} out`,
    request.first_token_seconds && `first token after ${duration(request.first_token_seconds)}`,
    request.forced_thoughts && "reasoning cut by its budget",
    request.resumes && counted(request.resumes, "resume"),
    `by ${request.caller}`,
    request.trace_id && `trace ${request.trace_id}`,
  ];
  const steps = request.steps.map((step) => {
    const seconds = lengthOf(step, request), offset = step.start / request.seconds;
    return element("div", `step ${step.name}`,
      element("span", "key", step.name),
      element("div", offset > 0.5 ? "track late" : "track",
        piece("", seconds / request.seconds, offset), step.member && element("small", "", step.member)),
      element("span", "", duration(seconds)));
  });
  return [element("code", "", request.request_id), element("p", "note", facts.filter(Boolean).join(" · ")), ...steps];
}

// A running request's row may be redrawn between a press and its release, so the press counts too.
for (const kind of ["pointerdown", "click"]) {
  byId("list").addEventListener(kind, (event) => {
    const row = event.target.closest(".request");
    if (row) choose(row.value);
  });
}
